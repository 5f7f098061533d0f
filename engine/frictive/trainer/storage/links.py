"""Copies of a saved model that take no time or space."""

import os
import shutil
from pathlib import Path


def link_folder(source: Path, target: Path) -> None:
    """Its files become hard links, or plain copies where the file system has none."""
    shutil.copytree(source, target, copy_function=_link, dirs_exist_ok=True)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
