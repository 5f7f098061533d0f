"""What every evaluation has: held-back rows, intervals and a report."""
