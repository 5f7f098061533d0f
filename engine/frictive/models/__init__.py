"""Finds, loads, adapts and saves models. It knows nothing of training."""
