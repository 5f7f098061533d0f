// Each lane holds one query of one head, so a softmax needs no sum across lanes, and heads that share keys load them once.
#include "attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

// After the standard headers, whose functions the other files share. Python calls this file only where AVX-512 runs.
#if BUILT_FOR_AVX512
#pragma GCC target("avx512f")
#endif
#include "lanes.h"

namespace frictive {
namespace {

constexpr int KEYS = 64;  // taken at once

// Up to LANES queries of one segment. They are numbered along its path, and within a node by the heads of a group.
struct Tile {
  const int64_t* path;
  int64_t first, count;
};

std::vector<Tile> tiles_of(const Attention& a) {
  std::vector<Tile> tiles;
  const int64_t group = a.heads / a.kv_heads;
  for (int64_t s = 0; s < a.segments; ++s) {
    const int64_t end = (a.cu_seqlens_k[s + 1] - a.cu_seqlens_k[s]) * group;
    for (int64_t first = end - (a.cu_seqlens_q[s + 1] - a.cu_seqlens_q[s]) * group; first < end; first += LANES)
      tiles.push_back({a.paths + a.cu_seqlens_k[s], first, std::min<int64_t>(LANES, end - first)});
  }
  return tiles;
}

// One thread's work on one head of keys, and its scratch memory.
class Worker {
 public:
  Worker(const Attention& attention, int64_t kv_head) : a(attention), kv_head(kv_head) {}

  void forward(const Tile& next) {
    begin(next);
    alignas(64) float row_maxes[LANES], exp_sums[LANES] = {};
    std::fill_n(row_maxes, LANES, -1e30f);
    const Matrix row_max{row_maxes, 0}, exp_sum{exp_sums, 0};
    for (int64_t start = first_key; start < end_key; start += KEYS) {
      const int64_t count = score(start);
      for (int v = 0; v < VECTORS; ++v) {
        Floats new_max = row_max.vector(0, v), sum = {};
        for (int64_t k = 0; k < count; ++k) new_max = scores.vector(k, v) > new_max ? scores.vector(k, v) : new_max;
        for (int64_t k = 0; k < count; ++k) {
          exponentiate(scores.vector(k, v) -= new_max);
          sum += scores.vector(k, v);
        }
        Floats decay = row_max.vector(0, v) - new_max;
        exponentiate(decay);
        row_max.vector(0, v) = new_max;
        exp_sum.vector(0, v) = exp_sum.vector(0, v) * decay + sum;
        for (int64_t d = 0; d < a.size; ++d) result.vector(d, v) *= decay;
      }
      multiply<true>(result, values.transposed(), scores, a.size, count);
    }
    for (int64_t lane = 0; lane < tile.count; ++lane) {
      *of_lane(a.logsumexp, lane) = row_maxes[lane] + std::log(exp_sums[lane]);
      write(of_lane(a.out, lane), lane, 1 / exp_sums[lane]);
    }
  }

  void backward(const Tile& next, const Gradients& g, int64_t copy) {
    begin(next);
    read(g.out, 1, upstream, upstream_by_lane);
    alignas(64) float logsumexps[LANES] = {}, means[LANES] = {};
    for (int64_t lane = 0; lane < tile.count; ++lane) {
      logsumexps[lane] = *of_lane(a.logsumexp, lane);
      const float* out = of_lane(a.out, lane);
      for (int64_t d = 0; d < a.size; ++d) means[lane] += out[d] * upstream_by_lane(lane, d);
    }
    const Matrix logsumexp{logsumexps, 0}, mean{means, 0};
    for (int64_t start = first_key; start < end_key; start += KEYS) {
      const int64_t count = score(start);
      multiply<false>(grad_scores, values, upstream, count, a.size);
      for (int64_t k = 0; k < count; ++k)
        for (int v = 0; v < VECTORS; ++v) {
          exponentiate(scores.vector(k, v) -= logsumexp.vector(0, v));
          grad_scores.vector(k, v) = (grad_scores.vector(k, v) - mean.vector(0, v)) * scores.vector(k, v);
        }
      multiply<true>(result, keys.transposed(), grad_scores, a.size, count);
      add_along_path(g.key, copy * a.kv_heads + kv_head, grad_scores, queries_by_lane, start, count);
      add_along_path(g.value, copy * a.kv_heads + kv_head, scores, upstream_by_lane, start, count);
    }
    for (int64_t lane = 0; lane < tile.count; ++lane) write(of_lane(g.query, lane), lane, a.scale);
  }

 private:
  const Attention& a;
  const int64_t kv_head, group = a.heads / a.kv_heads, padded = (a.size + LANES - 1) / LANES * LANES;
  std::vector<std::vector<float>> memory;
  const Matrix queries = scratch(padded, LANES), upstream = scratch(padded, LANES), result = scratch(padded, LANES);
  const Matrix queries_by_lane = scratch(LANES, padded), upstream_by_lane = scratch(LANES, padded);
  const Matrix keys = scratch(KEYS, padded), values = scratch(KEYS, padded), sums = scratch(KEYS, padded);
  const Matrix scores = scratch(KEYS, LANES), grad_scores = scratch(KEYS, LANES), depths = scratch(1, LANES);
  Tile tile;
  int64_t first_key, end_key;

  Matrix scratch(int64_t rows, int64_t columns) {
    float* data = memory.emplace_back(rows * columns + WIDTH).data();
    return {data + -reinterpret_cast<uintptr_t>(data) / sizeof(float) % WIDTH, columns};  // on a cache line
  }

  int64_t depth(int64_t lane) const { return (tile.first + lane) / group; }

  float* of_lane(const Heads& heads, int64_t lane) const {
    return heads.at(tile.path[depth(lane)], kv_head * group + (tile.first + lane) % group);
  }

  void begin(const Tile& next) {
    tile = next;
    first_key = std::max<int64_t>(0, depth(0) + 1 - a.window), end_key = depth(tile.count - 1) + 1;
    for (int lane = 0; lane < LANES; ++lane) depths(0, lane) = depth(lane);
    read(a.query, a.scale, queries, queries_by_lane);
    std::fill_n(result.data, padded * LANES, 0.f);
  }

  // Lanes past the tile's end keep what they held. Nothing reads what comes of it.
  void read(const Heads& source, float factor, Matrix by_column, Matrix by_lane) const {
    for (int64_t lane = 0; lane < tile.count; ++lane) {
      const float* row = of_lane(source, lane);
      for (int64_t d = 0; d < a.size; ++d) by_column(d, lane) = by_lane(lane, d) = row[d] * factor;
    }
  }

  void write(float* row, int64_t lane, float factor) const {
    for (int64_t d = 0; d < a.size; ++d) row[d] = result(d, lane) * factor;
  }

  // Loads the keys and values from `start` on, scores them, and says how many they are.
  int64_t score(int64_t start) {
    const int64_t count = std::min<int64_t>(KEYS, end_key - start);
    for (int64_t k = 0; k < count; ++k) {
      std::copy_n(a.key.at(tile.path[start + k], kv_head), a.size, &keys(k, 0));
      std::copy_n(a.value.at(tile.path[start + k], kv_head), a.size, &values(k, 0));
    }
    multiply<false>(scores, keys, queries, count, a.size);
    for (int64_t k = 0; k < count; ++k)
      if (start + k > depth(0) || start + k < end_key - a.window)
        for (int v = 0; v < VECTORS; ++v) {
          const Floats distance = depths.vector(0, v) - float(start + k);
          scores.vector(k, v) = distance < 0.f ? -INFINITY : scores.vector(k, v);
          scores.vector(k, v) = distance >= float(a.window) ? -INFINITY : scores.vector(k, v);
        }
    return count;
  }

  // target[each key's node, head] += weights [keys, lanes] @ rows [lanes, size]
  void add_along_path(const Heads& target, int64_t head, Matrix weights, Matrix rows, int64_t start, int64_t count) {
    for (int64_t d = 0; d < padded; d += LANES)
      multiply<false>(sums.from_column(d), weights, rows.from_column(d), count, tile.count);
    for (int64_t k = 0; k < count; ++k) {
      float* row = target.at(tile.path[start + k], head);
      for (int64_t d = 0; d < a.size; ++d) row[d] += sums.data[k * padded + d];
    }
  }
};

// Calls work(worker, tile, copy) for every tile and head of keys. Tiles are dealt in turn to the gradients' copies.
template <typename Work>
void in_parallel(const Attention& a, int64_t copies, Work work) {
  const std::vector<Tile> tiles = tiles_of(a);
#pragma omp parallel for num_threads(a.threads) schedule(dynamic)
  for (int64_t task = 0; task < a.kv_heads * copies; ++task) {
    Worker worker(a, task / copies);
    for (size_t t = task % copies; t < tiles.size(); t += copies) work(worker, tiles[t], task % copies);
  }
}

}  // namespace

void attention_forward(const Attention& a) {
  in_parallel(a, a.threads, [](Worker& worker, const Tile& tile, int64_t) { worker.forward(tile); });
}

void attention_backward(const Attention& a, const Gradients& g) {
  in_parallel(a, g.copies, [&](Worker& worker, const Tile& tile, int64_t copy) { worker.backward(tile, g, copy); });
}

}  // namespace frictive
