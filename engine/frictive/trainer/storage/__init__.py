"""What a run writes: its folder, checkpoints, metrics and exports."""
