// The token tree: a trie over token sequences, numbered depth first.
#pragma once

#include <cstdint>
#include <vector>

namespace frictive {

using Indices = std::vector<int64_t>;

// Sequence s is tokens[offsets[s]] up to tokens[offsets[s + 1]].
struct Sequences {
  const int32_t* tokens;
  const int64_t* offsets;
  int64_t count;

  const int32_t* begin(int64_t s) const { return tokens + offsets[s]; }
  const int32_t* end(int64_t s) const { return tokens + offsets[s + 1]; }
  int64_t length(int64_t s) const { return offsets[s + 1] - offsets[s]; }
  bool before(int64_t a, int64_t b) const;
  int64_t common_prefix(int64_t a, int64_t b) const;
  // Sequences first up to last, in lexicographic order.
  Indices sorted(int64_t first, int64_t last) const;
};

// Sequences are sorted lexicographically. Each adds the suffix that it does not share as one segment of nodes.
// A segment's path is the nodes from the root to the segment's end.
struct Tree {
  Indices tokens, depths;  // per node
  Indices nodes;           // per input token: the node that stands for it
  Indices cu_seqlens_q{0};  // segment s is nodes cu_seqlens_q[s] up to cu_seqlens_q[s + 1]
  Indices paths, cu_seqlens_k{0};
};

Tree build_tree(const Sequences& sequences);

// The number of nodes in the tree of sequences first up to last.
int64_t tree_size(const Sequences& sequences, int64_t first, int64_t last);

}  // namespace frictive
