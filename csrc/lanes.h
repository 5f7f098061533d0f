// Arithmetic on rows of LANES floats, sized for AVX-512's registers.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace frictive {

constexpr int WIDTH = 16, VECTORS = 2, LANES = WIDTH * VECTORS;
constexpr int ROWS = 8;  // of a matmul, held in registers at once

using Floats = float __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));
using Integers = int32_t __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));

struct Matrix {
  float* data;
  int64_t row_stride, column_stride = 1;

  float& operator()(int64_t row, int64_t column) const { return data[row * row_stride + column * column_stride]; }
  Floats& vector(int64_t row, int index) const { return reinterpret_cast<Floats*>(data + row * row_stride)[index]; }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
  Matrix from_column(int64_t column) const { return {data + column, row_stride}; }
};

// c = a @ b, or c += a @ b, for a [rows, depth] and b [depth, LANES]. `rows` is rounded up to a multiple of ROWS.
template <bool add>
inline void multiply(Matrix c, Matrix a, Matrix b, int64_t rows, int64_t depth) {
  for (int64_t first = 0; first < rows; first += ROWS) {
    Floats sums[ROWS][VECTORS] = {};
    for (int64_t k = 0; k < depth; ++k)
#pragma GCC unroll 8
      for (int row = 0; row < ROWS; ++row)
        for (int v = 0; v < VECTORS; ++v) sums[row][v] += a(first + row, k) * b.vector(k, v);
#pragma GCC unroll 8
    for (int row = 0; row < ROWS; ++row)
      for (int v = 0; v < VECTORS; ++v)
        c.vector(first + row, v) = add ? c.vector(first + row, v) + sums[row][v] : sums[row][v];
  }
}

// In place, for x <= 0, as 2^n · exp(r) with |r| <= ln 2 / 2. Below -60 it is 0, which keeps slow subnormals away.
inline void exponentiate(Floats& x) {
  constexpr float ROUNDER = 0x1.8p23f, LN2_HIGH = 0x1.62e4p-1f, LN2_LOW = 0x1.7f7d1cp-20f;
  const Floats shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER, r = x - n * LN2_HIGH - n * LN2_LOW;
  Floats series = r * (1.f / 5040) + 1.f / 720;
  for (float coefficient : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + coefficient;
  const Integers power = ((Integers)shifted + 127) << 23;
  x = x < -60.f ? 0.f : series * (Floats)power;
}

}  // namespace frictive
