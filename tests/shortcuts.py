"""Work that tiny runs would repeat hundreds of times, and that the tests skip or make cheap."""

import gc
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch


def freeze_live_objects():
    """Hides them from the garbage collector. Every run collects, which would walk all that the libraries imported."""
    gc.collect()
    gc.freeze()


@contextmanager
def figures_not_drawn():
    """They are still built, but saved as empty files, because drawing one takes longer than a tiny run's training."""
    with patch("matplotlib.figure.Figure.savefig", lambda _figure, path, **_: Path(path).touch()):
        yield
