"""One interface to any model that teaches, judges or is tested: in this process, or behind an endpoint."""
