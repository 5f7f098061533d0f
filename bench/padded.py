"""`frictive train` on padded batches, as it runs a model that cannot share. `race.py --padded` starts it."""

import sys
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from frictive.cli import collect_rarely, main, use_expandable_segments

if __name__ == "__main__":
    # As our commands do, before the slow imports.
    collect_rarely()
    use_expandable_segments()

    from frictive.trainer import probing
    from frictive.tree.probe import probe
    from frictive.tree.scoring import ModelScorer

    def probe_and_pad(*arguments: Any, **options: Any) -> ModelScorer:
        return replace(probe(*arguments, **options), layout="padded", why_unshared="the benchmark asks for that")

    with patch.object(probing, "probe", probe_and_pad):
        main(["train", *sys.argv[1:]])
