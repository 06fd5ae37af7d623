// Products of small fp32 matrices, computed in tiles that fit the vector registers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <utility>

// A tile only gets its caller's instruction set if it is inlined, and Clang's `flatten` stops after one level.
#ifdef __clang__
#pragma clang attribute push(__attribute__((always_inline)), apply_to = function)
#endif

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

inline int64_t tiles(int64_t size, int64_t tile) { return (size + tile - 1) / tile; }

// Calls `use` with `count`, which is between 1 and `most`, as a constant.
template <int most, class Use>
inline void with_constant(int64_t count, const Use& use) {
  if constexpr (most > 1)
    if (count < most) return with_constant<most - 1>(count, use);
  use(std::integral_constant<int, most>{});
}

// Memory that will be needed soon after a product.
struct Upcoming {
  uintptr_t address;
  int64_t bytes;
};

// Asks for upcoming memory bit by bit, evenly over a product's innermost steps, so that it arrives meanwhile.
template <int lanes>
class Prefetcher {
 public:
  // The product has `rows` rows, and takes `steps` steps for each tile of them.
  Prefetcher(Upcoming upcoming, int64_t rows, int64_t steps) : address_(upcoming.address) {
    const int64_t per_step = rows / kTileRows * requests(kTileRows) + (rows % kTileRows ? requests(1) : 0);
    stride_ = std::min<int64_t>(upcoming.bytes / (per_step * steps + 1) + 1, 64);
  }

  template <int tile_rows>
  void step() {
    constexpr int kLocality = tile_rows < kTileRows ? 3 : 2;  // A full tile needs the L1 cache for its own operands.
    for (int i = 0; i < requests(tile_rows); ++i, address_ += stride_)
      __builtin_prefetch(reinterpret_cast<void*>(address_), 0, kLocality);
  }

 private:
  // A step of AVX-512 reads four cache lines of the right operand. Only a partial tile has time to ask for as many.
  static constexpr int requests(int tile_rows) { return lanes < 16 ? 1 : tile_rows < kTileRows ? 4 : 2; }

  uintptr_t address_;
  int64_t stride_;
};

// Sets `out` to the sums of neighbouring lanes, first those of `a` and then those of `b`.
template <int lanes, int... lane>
inline void add_neighbours(const typename Register<lanes>::Vector& a, const typename Register<lanes>::Vector& b,
                           typename Register<lanes>::Vector& out, std::integer_sequence<int, lane...>) {
  using Vector = typename Register<lanes>::Vector;
  out = Vector{(2 * lane < lanes ? a : b)[2 * lane % lanes]...} +
        Vector{(2 * lane < lanes ? a : b)[2 * lane % lanes + 1]...};
}

// Sums the lanes of each of `count` vectors into one float of `totals`, which has room for whole vectors.
template <int lanes, int count, int lanes_per_total = lanes>
inline void sum_lanes(const typename Register<lanes>::Vector* vectors, float* totals) {
  using Vector = typename Register<lanes>::Vector;
  if constexpr (lanes_per_total == 1) {
    for (int i = 0; i < count; ++i) reinterpret_cast<Vector*>(totals)[i] = vectors[i];
  } else {
    Vector halved[(count + 1) / 2];
#pragma GCC unroll 12
    for (int i = 0; i < count; i += 2) {
      const Vector a = vectors[i], b = vectors[std::min(i + 1, count - 1)];
      add_neighbours<lanes>(a, b, halved[i / 2], std::make_integer_sequence<int, lanes>{});
    }
    sum_lanes<lanes, (count + 1) / 2, lanes_per_total / 2>(halved, totals);
  }
}

template <int lanes, int rows>
inline void dot_products_tile(Panel left, Panel right, int64_t columns, int64_t depth, Panel out,
                              Prefetcher<lanes>& prefetcher) {
  using Vector = typename Register<lanes>::Vector;
  constexpr int kColumns = kTileColumns<lanes>;
  const float* rights[kColumns];  // A tile that overhangs repeats its last column.
  for (int c = 0; c < kColumns; ++c) rights[c] = right.from(std::min<int64_t>(c, columns - 1), 0).data;
  Vector sums[rows * kColumns] = {};
  int64_t k = 0;
  for (; k + lanes <= depth; k += lanes) {
    prefetcher.template step<rows>();
#pragma GCC unroll 6
    for (int r = 0; r < rows; ++r) {
      const Vector of_left = *reinterpret_cast<const Vector*>(left.from(r, k).data);
#pragma GCC unroll 4
      for (int c = 0; c < kColumns; ++c)
        sums[r * kColumns + c] += of_left * *reinterpret_cast<const Vector*>(rights[c] + k);
    }
  }
  float totals[rows * kColumns + lanes];
  sum_lanes<lanes, rows * kColumns>(sums, totals);
  if (k == depth && columns == kColumns) {
    for (int r = 0; r < rows; ++r) std::memcpy(out.from(r, 0).data, totals + r * kColumns, 4 * kColumns);
    return;
  }
#pragma GCC unroll 1
  for (int64_t i = 0; i < rows * columns; ++i) {
    const int64_t r = i / columns, c = i % columns;
    *out.from(r, c).data =
        std::inner_product(rights[c] + k, rights[c] + depth, left.from(r, k).data, totals[r * kColumns + c]);
  }
}

// Sets `out`, [rows, columns], to `left @ right.T`. Both operands have rows of `depth`.
template <int lanes>
inline void dot_products(Panel left, Panel right, int64_t rows, int64_t columns, int64_t depth, Panel out,
                         Upcoming upcoming) {
  constexpr int kColumns = kTileColumns<lanes>;
  Prefetcher<lanes> prefetcher(upcoming, rows, tiles(columns, kColumns) * (depth / lanes));
  for (int64_t r = 0; r < rows; r += kTileRows) {
    with_constant<kTileRows>(rows - r, [&](auto tile_rows) {
      for (int64_t c = 0; c < columns; c += kColumns)
        dot_products_tile<lanes, tile_rows>(left.from(r, 0), right.from(c, 0), std::min<int64_t>(kColumns, columns - c),
                                            depth, out.from(r, c), prefetcher);
    });
  }
}

template <int lanes, int rows, int vectors, class Prefetcher>
inline void add_product_tile(Scalars left, Panel right, int64_t depth, Panel out, Prefetcher& prefetcher) {
  using Vector = typename Register<lanes>::Vector;
  Vector sums[rows][vectors] = {};
  for (int64_t k = 0; k < depth; ++k) {
    prefetcher.template step<rows>();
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
inline void add_product(Scalars left, Panel right, int64_t rows, int64_t columns, int64_t depth, Panel out,
                        Upcoming upcoming) {
  constexpr int kVectors = kTileColumns<lanes>;
  Prefetcher<lanes> prefetcher(upcoming, rows, tiles(columns, lanes * kVectors) * depth);
  for (int64_t r = 0; r < rows; r += kTileRows) {
    const Scalars of_left = {left.data + r * left.row_stride, left.row_stride, left.column_stride};
    with_constant<kTileRows>(rows - r, [&](auto tile_rows) {
      int64_t c = 0;
      for (; c + lanes * kVectors <= columns; c += lanes * kVectors)
        add_product_tile<lanes, tile_rows, kVectors>(of_left, right.from(0, c), depth, out.from(r, c), prefetcher);
      for (; c + lanes <= columns; c += lanes)
        add_product_tile<lanes, tile_rows, 1>(of_left, right.from(0, c), depth, out.from(r, c), prefetcher);
      for (; c < columns; ++c)
        add_product_tile<1, tile_rows, 1>(of_left, right.from(0, c), depth, out.from(r, c), prefetcher);
    });
  }
}

}  // namespace moe_comm

#ifdef __clang__
#pragma clang attribute pop
#endif
