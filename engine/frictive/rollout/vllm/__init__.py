"""Sampling with vLLM: in the training process (`colocated`), or from a server (`server`)."""
