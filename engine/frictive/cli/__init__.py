"""The `frictive` command. A subcommand's module is imported only when it runs, because it may import torch."""

import errno
import importlib
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from frictive import process
from frictive.errors import Stopped, UserError
from frictive.process import collect_rarely

COMMANDS = {
    "train": "train a model, with a built-in method or one of your own",
    "inspect": "show training rows as the model will see them",
    "plan": "estimate the memory that a run needs on each GPU",
    "build": "write training data from transcripts, prompts or questions",
    "eval": "evaluate a model, and write a report with confidence intervals",
    "compare": "compare the results and settings of several runs",
    "export": "write a standalone model from a run or a checkpoint",
    "intervene": "run a friction agent on rows, transcripts or a live conversation",
}
USAGE = "usage: frictive COMMAND [--help]\n       frictive --version\n\nCommands:\n" + "\n".join(
    f"  {name:<11}{text}" for name, text in COMMANDS.items()
)


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    arguments = [
        argument for argument in arguments if not argument.startswith(("--local_rank=", "--local-rank="))
    ]  # launchers'
    if arguments[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return
    if arguments[:1] == ["--version"]:
        print(f"frictive {version('frictive')}")
        return
    with reporting_mistakes():
        if not arguments or arguments[0] not in COMMANDS:
            raise UserError(f"{_no_command(''.join(arguments[:1]))}\n{USAGE}")
        collect_rarely()
        use_expandable_segments()
        with process.owned():
            importlib.import_module(f"frictive.cli.{arguments[0]}").main(arguments[1:])


def _no_command(word: str) -> str:
    from frictive.api.registry import METHODS
    from frictive.options import nearest

    if not word or word.startswith("-"):
        return "Name a command."
    advice = f" Did you mean frictive train {word}?" if word in METHODS else nearest(word, COMMANDS)
    return f"There is no command {word!r:.60}.{advice}"


def use_expandable_segments() -> None:
    """Turns on the CUDA allocator's `expandable_segments`, since tensors of changing shapes would fragment memory.

    torch reads this when it first uses the GPU. Any value that the user has set is kept.
    """
    names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # torch takes the first that is set
    name = next((name for name in names if name in os.environ), names[0])
    chosen = os.environ.get(name, "")
    if "expandable_segments" not in chosen:
        os.environ[name] = ",".join(filter(None, [chosen, "expandable_segments:True"]))


@contextmanager
def reporting_mistakes() -> Iterator[None]:
    """Turns an expected failure into one message and an exit status, with no traceback."""
    try:
        yield
    except UserError as mistake:
        # Every rank usually finds the same mistake, and the launcher ends them all once the first has said it.
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(5)
        print(f"error: {mistake}", file=sys.stderr)
        sys.exit(2)
    except Stopped as stop:
        if os.environ.get("RANK", "0") == "0":
            print(f"Stopped by {stop}. Run the same command again to go on.", flush=True)
        sys.exit(stop.status)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        # The second is how `tempfile` reports that it can write nowhere, which some libraries ask on import.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) and "No usable temporary directory" not in str(error):
            raise
        print(f"error: {error}. Free some disk space, and run the same command again.", file=sys.stderr)
        sys.exit(2)


def recipe(method: str) -> None:
    """`frictive train METHOD`, for a script that a launcher starts."""
    main(["train", method, *sys.argv[1:]])
