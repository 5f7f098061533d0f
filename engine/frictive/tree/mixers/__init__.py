"""Mixers on the tree. A mixer is a module that passes information between tokens by other means than attention."""
