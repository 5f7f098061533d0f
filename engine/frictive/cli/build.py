"""`frictive build KIND`"""

from frictive.api.functions import build
from frictive.api.registry import BUILDS
from frictive.cli.tasks import run_task


def main(arguments: list[str]) -> None:
    run_task("frictive build", arguments, BUILDS, build)
