"""FAAF: building friction data, intervening, and judging interventions."""
