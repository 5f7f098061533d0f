"""Friction agents: their data, the FPO methods, and their evaluations."""
