"""ReTAS: measuring actor-observer asymmetry, and training it out."""
