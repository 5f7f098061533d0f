"""Rewards for sampled completions."""
