"""Using a trained friction agent."""
