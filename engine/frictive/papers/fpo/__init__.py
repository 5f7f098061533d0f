"""FPO: its three methods, friction scorers and evaluations."""
