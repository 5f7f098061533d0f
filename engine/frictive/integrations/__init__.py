"""The token tree inside other libraries' trainers."""
