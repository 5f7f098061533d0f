"""Messages and chat templates, turned into tokens."""
