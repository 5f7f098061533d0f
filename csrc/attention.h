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
  Heads logsumexp;  // of size 1
  int64_t heads, kv_heads, size;
  const int64_t *paths, *cu_seqlens_k, *cu_seqlens_q;  // as in `Tree`
  int64_t segments, window;  // a query sees `window` keys, its own included
  float scale;
  int threads;
};

// Threads never add to one address, so the result does not depend on their timing: keys and values have `copies` zeroed
// gradients for each head, side by side, which the caller sums.
struct Gradients {
  Heads out, query, key, value;
  int64_t copies;
};

// Writes `out` and `logsumexp`.
void attention_forward(const Attention& attention);

void attention_backward(const Attention& attention, const Gradients& gradients);

}  // namespace frictive
