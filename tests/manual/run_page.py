"""Runs the blocks of one page in order, in the current folder."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import ModuleType

from manual import pages, stand_ins

SERVER_ADDRESS = re.compile(r"https?://[\w.:-]+/v1\b")
OUR_COMMAND = re.compile(r"(?:^|\| *)(frictive .*)|\b((?:recipes|bench)/\w+\.py(?: .*)?)$", re.MULTILINE)
PARSES_FLAGS = re.compile(r"tyro\.cli\(|recipe\(")


def shell(script, **environment):
    if status := subprocess.run(["bash", "-eo", "pipefail", "-c", script], env=os.environ | environment).returncode:
        sys.exit(f"The block ended with status {status}.")


def compiled(page, block, text):
    """With the page's own line numbers, in a file so that `inspect` finds the source."""
    path = Path(f".{Path(page).stem}-{block.line}.py").resolve()
    path.write_text("\n" * block.line + text)
    return compile(path.read_text(), str(path), "exec")


def parse_flags(script):
    for match in OUR_COMMAND.finditer(script.replace("\\\n", " ")):
        words = shlex.split(match[1] or f"python {match[2]}", comments=True)
        if match[2] and not PARSES_FLAGS.search(Path(words[1]).read_text()):
            continue
        end = next((index for index, word in enumerate(words) if word in ("|", ">", "&", "&&")), None)
        shell(shlex.join(word for word in words[:end] if word != "…"), MANUAL_PARSE_ONLY="1")


def run_block(page, block, namespace):
    text = SERVER_ADDRESS.sub(os.environ["MANUAL_TEACHER"], block.text)
    if block.reason_not_run and block.language == "python":
        compiled(page, block, text)
    elif block.reason_not_run:
        parse_flags(text)
    elif "://" in SERVER_ADDRESS.sub("", block.text):
        sys.exit("A block that names a server needs <!-- not run: REASON -->.")
    elif block.language == "python":
        exec(compiled(page, block, text), namespace)
    else:
        shell(text)


def main(page):
    sys.path.insert(0, str(Path.cwd()))
    notebook = sys.modules["__main__"] = ModuleType("__main__")
    vars(notebook).update({name: name for name in stand_ins.MODELS})
    for command in stand_ins.commands_for_runs(pages.read(page)):
        shell(command)
    for block in pages.blocks(page):
        if block.file:
            Path(block.file).parent.mkdir(parents=True, exist_ok=True)
            Path(block.file).write_text(block.text)
        elif block.language in ("sh", "python"):
            print(f"\n===== {page}:{block.line}\n{block.text}-----")
            run_block(page, block, vars(notebook))


if __name__ == "__main__":
    main(sys.argv[1])
