"""The library's way in. `functions.py` has `train`, `build` and `evaluate`."""
