// Flash attention on the token tree, for a CPU, in fp32. Keys and values are read along each path where they lie.
#pragma once

#include <cstdint>

// Clang takes no target from a pragma, and without AVX-512 this is slower than PyTorch.
#if defined(__x86_64__) && !defined(__clang__)
#define BUILT_FOR_AVX512 true
#else
#define BUILT_FOR_AVX512 false
#endif

namespace frictive {

// [nodes, heads, size], with the last dimension dense.
struct Heads {
  float* data;
  int64_t node_stride, head_stride;

  float* at(int64_t node, int64_t head) const { return data + node * node_stride + head * head_stride; }
};

struct Attention {
  Heads query, key, value, out;
  Heads normaliser;  // of size 1: the log of each softmax's sum
  int64_t heads, kv_heads, size;
  const int64_t *paths, *cu_seqlens_k, *cu_seqlens_q;  // as in `Tree`
  int64_t runs, window;  // `runs` counts segments; a query sees `window` keys, its own included
  float scale;
  int threads;
};

// Threads never add to one address, so the result does not depend on their timing: keys and values have `shares` zeroed
// gradients for each head, side by side, which the caller sums.
struct Gradients {
  Heads out, query, key, value;
  int64_t shares;
};

// Writes `out` and `normaliser`.
void attend(const Attention& attention);

void differentiate(const Attention& attention, const Gradients& gradients);

}  // namespace frictive
