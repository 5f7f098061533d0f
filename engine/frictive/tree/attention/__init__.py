"""Attention on the token tree: each segment attends to its own path from the root.

Sequences are sorted lexicographically. Each adds the suffix that it does not share as one segment of consecutive nodes.
"""

from frictive.tree.attention.dispatch import KEPT_GATHER, attend
from frictive.tree.attention.metadata import Attention, TreeAttentionMetadata

__all__ = ["KEPT_GATHER", "Attention", "TreeAttentionMetadata", "attend"]
