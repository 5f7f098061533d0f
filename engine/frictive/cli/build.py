"""`frictive build KIND`"""

from frictive.api import build
from frictive.cli.tasks import run_one
from frictive.registry import BUILDS


def main(arguments: list[str]) -> None:
    run_one("frictive build", arguments, BUILDS, build)
