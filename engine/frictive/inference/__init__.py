"""Local and served models as teachers and judges, and the cache of their answers."""
