"""Scoring sequences on a token tree, which holds each distinct prefix once."""
