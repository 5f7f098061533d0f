"""Reads a YAML file that was written for TRL 1.21's command line. Nothing here imports TRL."""
