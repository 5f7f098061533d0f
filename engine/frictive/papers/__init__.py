"""Each paper's data builders, rewards and evaluations."""
