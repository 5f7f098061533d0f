"""Sampling completions, and rating them."""
