"""A training run, from settings to a saved model. `run.py` is the place to start."""
