"""Faster layers that are put into a loaded model, and change nothing but rounding."""
