"""Simulated groups that talk a puzzle through, with a friction agent in the room."""
