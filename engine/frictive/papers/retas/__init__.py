"""ReTAS: attribution cases, trajectories, the method and its evaluations."""
