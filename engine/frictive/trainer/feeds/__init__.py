"""What gives the loop its steps: fixed rows, or the policy's own rollouts."""
