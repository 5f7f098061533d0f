"""`frictive eval KIND`"""

from frictive.api import evaluate
from frictive.cli.tasks import run_one
from frictive.registry import EVALUATIONS


def main(arguments: list[str]) -> None:
    run_one("frictive eval", arguments, EVALUATIONS, evaluate)
