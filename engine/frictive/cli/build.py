"""`frictive build KIND`"""

from frictive.api.functions import build
from frictive.api.registry import BUILDS
from frictive.cli.tasks import run_one


def main(arguments: list[str]) -> None:
    run_one("frictive build", arguments, BUILDS, build)
