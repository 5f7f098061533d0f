#include "tree.h"

#include <algorithm>
#include <numeric>

namespace frictive {

bool Sequences::before(int64_t a, int64_t b) const {
  return std::lexicographical_compare(begin(a), end(a), begin(b), end(b));
}

int64_t Sequences::common_prefix(int64_t a, int64_t b) const {
  return std::mismatch(begin(a), end(a), begin(b), end(b)).first - begin(a);
}

Indices Sequences::sorted(int64_t first, int64_t last) const {
  Indices order(last - first);
  std::iota(order.begin(), order.end(), first);
  std::stable_sort(order.begin(), order.end(), [this](int64_t a, int64_t b) { return before(a, b); });
  return order;
}

// In lexicographic order no earlier sequence shares more with a sequence than the one just before it,
// so one path is all the state that the trie needs.
Tree build_tree(const Sequences& sequences) {
  Tree tree;
  tree.nodes.resize(sequences.offsets[sequences.count]);
  Indices path;
  int64_t previous = -1;
  for (int64_t s : sequences.sorted(0, sequences.count)) {
    const int64_t shared = previous < 0 ? 0 : sequences.common_prefix(previous, s);
    path.resize(shared);
    for (int64_t depth = shared; depth < sequences.length(s); ++depth) {
      path.push_back(tree.tokens.size());
      tree.tokens.push_back(sequences.begin(s)[depth]);
      tree.depths.push_back(depth);
    }
    std::copy(path.begin(), path.end(), tree.nodes.begin() + sequences.offsets[s]);
    if (shared < sequences.length(s)) {
      tree.cu_seqlens_q.push_back(tree.tokens.size());
      tree.paths.insert(tree.paths.end(), path.begin(), path.end());
      tree.cu_seqlens_k.push_back(tree.paths.size());
    }
    previous = s;
  }
  return tree;
}

int64_t tree_size(const Sequences& sequences, int64_t first, int64_t last) {
  int64_t size = 0, previous = -1;
  for (int64_t s : sequences.sorted(first, last)) {
    size += sequences.length(s) - (previous < 0 ? 0 : sequences.common_prefix(previous, s));
    previous = s;
  }
  return size;
}

}  // namespace frictive
