"""The Python interface. `functions.py` has `train`, `build` and `evaluate`."""
