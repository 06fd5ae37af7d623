// Products of small fp32 matrices, computed in tiles that fit the vector registers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

namespace moe_comm {

// Some rows of fp32 values. The stride is in floats.
struct Panel {
  float* data;
  int64_t stride;

  Panel from(int64_t row, int64_t column) const { return {data + row * stride + column, stride}; }
};

// Values that are read one at a time, so that they may as well be transposed.
struct Scalars {
  const float* data;
  int64_t row_stride, column_stride;

  float operator()(int64_t row, int64_t column) const { return data[row * row_stride + column * column_stride]; }
};

template <int lanes>
struct Register {
  typedef float Vector __attribute__((vector_size(4 * lanes), aligned(4), may_alias));
};

// A tile's sums and operands fill the 32 registers of AVX-512, or the 16 of the other instruction sets.
constexpr int kTileRows = 6;
template <int lanes>
constexpr int kTileColumns = lanes == 16 ? 4 : 2;

// Calls `use` with `count`, which is between 1 and `most`, as a constant.
template <int most, class Use>
inline void with_constant(int64_t count, const Use& use) {
  if constexpr (most > 1)
    if (count < most) return with_constant<most - 1>(count, use);
  use(std::integral_constant<int, most>{});
}

template <int lanes>
inline float sum_of_lanes(const typename Register<lanes>::Vector& vector) {
  if constexpr (lanes == 2) {
    return vector[0] + vector[1];
  } else {
    const auto* halves = reinterpret_cast<const typename Register<lanes / 2>::Vector*>(&vector);
    return sum_of_lanes<lanes / 2>(halves[0] + halves[1]);
  }
}

template <int lanes, int rows>
inline void dot_products_tile(Panel left, Panel right, int64_t columns, int64_t depth, Panel out) {
  using Vector = typename Register<lanes>::Vector;
  constexpr int kColumns = kTileColumns<lanes>;
  const float* rights[kColumns];  // A tile that overhangs repeats its last column.
  for (int c = 0; c < kColumns; ++c) rights[c] = right.from(std::min<int64_t>(c, columns - 1), 0).data;
  Vector sums[rows][kColumns] = {};
  int64_t k = 0;
  for (; k + lanes <= depth; k += lanes) {
#pragma GCC unroll 6
    for (int r = 0; r < rows; ++r) {
      const Vector of_left = *reinterpret_cast<const Vector*>(left.from(r, k).data);
#pragma GCC unroll 4
      for (int c = 0; c < kColumns; ++c) sums[r][c] += of_left * *reinterpret_cast<const Vector*>(rights[c] + k);
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 4
    for (int c = 0; c < kColumns; ++c) {
      const Vector sum = sums[r][c];
      if (c < columns) *out.from(r, c).data = sum_of_lanes<lanes>(sum);
    }
  }
  for (; k < depth; ++k)
    for (int r = 0; r < rows; ++r)
      for (int c = 0; c < columns; ++c) *out.from(r, c).data += *left.from(r, k).data * rights[c][k];
}

// Sets `out`, [rows, columns], to `left @ right.T`. Both operands have rows of `depth`.
template <int lanes>
inline void dot_products(Panel left, Panel right, int64_t rows, int64_t columns, int64_t depth, Panel out) {
  for (int64_t r = 0; r < rows; r += kTileRows) {
    with_constant<kTileRows>(rows - r, [&](auto tile_rows) {
      for (int64_t c = 0; c < columns; c += kTileColumns<lanes>) {
        const int64_t tile_columns = std::min<int64_t>(kTileColumns<lanes>, columns - c);
        dot_products_tile<lanes, tile_rows>(left.from(r, 0), right.from(c, 0), tile_columns, depth, out.from(r, c));
      }
    });
  }
}

template <int lanes, int rows, int vectors>
inline void add_product_tile(Scalars left, Panel right, int64_t depth, Panel out) {
  using Vector = typename Register<lanes>::Vector;
  Vector sums[rows][vectors] = {};
  for (int64_t k = 0; k < depth; ++k) {
    const Vector* of_right = reinterpret_cast<const Vector*>(right.from(k, 0).data);
#pragma GCC unroll 6
    for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) sums[r][v] += left(r, k) * of_right[v];
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) reinterpret_cast<Vector*>(out.from(r, 0).data)[v] += sums[r][v];
  }
}

// Adds `left @ right` to `out`, [rows, columns].
template <int lanes>
inline void add_product(Scalars left, Panel right, int64_t rows, int64_t columns, int64_t depth, Panel out) {
  constexpr int kVectors = kTileColumns<lanes>;
  for (int64_t r = 0; r < rows; r += kTileRows) {
    const Scalars of_left = {left.data + r * left.row_stride, left.row_stride, left.column_stride};
    with_constant<kTileRows>(rows - r, [&](auto tile_rows) {
      int64_t c = 0;
      for (; c + lanes * kVectors <= columns; c += lanes * kVectors)
        add_product_tile<lanes, tile_rows, kVectors>(of_left, right.from(0, c), depth, out.from(r, c));
      for (; c + lanes <= columns; c += lanes)
        add_product_tile<lanes, tile_rows, 1>(of_left, right.from(0, c), depth, out.from(r, c));
      for (; c < columns; ++c) add_product_tile<1, tile_rows, 1>(of_left, right.from(0, c), depth, out.from(r, c));
    });
  }
}

}  // namespace moe_comm
