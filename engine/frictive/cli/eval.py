"""`frictive eval KIND`"""

from frictive.api.functions import evaluate
from frictive.api.registry import EVALUATIONS
from frictive.cli.tasks import run_task


def main(arguments: list[str]) -> None:
    run_task("frictive eval", arguments, EVALUATIONS, evaluate)
