// GEMMs of a few rows with their expert's matrix, as in decoding. A BLAS would first repack the matrix, which
// costs more than using it. kernels/interface.py has the contract.
#pragma once

#include "matrix.h"
#include "parallel.h"

namespace moe_comm {

// The forward kernel keeps its sums in registers, so it beats a BLAS up to more rows than the backward kernels do.
constexpr int64_t kFewRows = 16, kFewRowsBackward = 8;
// Every instruction set uses the same number of lanes, so that the order of additions is fixed.
constexpr int kLanes = 8;
// The sums and the operands of a tile of this size fill sixteen registers.
constexpr int kColumns = 2, kRowsAtOnce = 4;
using Lanes = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

// Sets out[r][c] to the dot product of left[r] and right[c], for `rows` rows and kColumns columns.
template <int rows>
inline void dot_tile(const float* const* left, const float* const* right, int64_t depth, uintptr_t upcoming,
                     float (*out)[kColumns]) {
  Lanes sums[rows][kColumns] = {};
  int64_t i = 0;
  for (; i + kLanes <= depth; i += kLanes) {
    // The matrix is read once, from memory. Each iteration uses one cache line of it, and asks for a later one.
    __builtin_prefetch(reinterpret_cast<const void*>(upcoming + i * 8));
    for (int r = 0; r < rows; ++r)
      for (int c = 0; c < kColumns; ++c)
        sums[r][c] += *reinterpret_cast<const Lanes*>(left[r] + i) * *reinterpret_cast<const Lanes*>(right[c] + i);
  }
  for (int r = 0; r < rows; ++r) {
    for (int c = 0; c < kColumns; ++c) {
      const Lanes s = sums[r][c];
      out[r][c] = ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
      for (int64_t j = i; j < depth; ++j) out[r][c] += left[r][j] * right[c][j];
    }
  }
}

// Returns each expert's first row. Throws unless all of them lie within `rows` rows, and `stack` has a matrix of
// `height` rows for each.
inline std::vector<int64_t> starts_of(const std::vector<int64_t>& counts, int64_t rows, Matrix stack, int64_t height) {
  const int64_t experts = counts.size();
  std::vector<int64_t> starts(experts + 1);
  for (int64_t expert = 0; expert < experts; ++expert) {
    if (counts[expert] < 0 || counts[expert] > rows - starts[expert])
      throw std::out_of_range("the counts do not fit " + std::to_string(rows) + " rows");
    starts[expert + 1] = starts[expert] + counts[expert];
  }
  if (experts * height > stack.rows) throw std::out_of_range("there are more counts than experts");
  return starts;
}

inline void add_multiple(float* __restrict sum, float factor, const float* __restrict row, int64_t width) {
  for (int64_t i = 0; i < width; ++i) sum[i] += factor * row[i];
}

// `weights` holds `width` rows for each expert. Experts with more than kFewRows rows are left to the caller.
inline void gemm_few_rows(Cpu cpu, Matrix left, Matrix weights, const std::vector<int64_t>& counts, Matrix out,
                          int64_t depth, int64_t width) {
  const int64_t experts = counts.size();
  const std::vector<int64_t> starts = starts_of(counts, std::min(left.rows, out.rows), weights, width);
  const int64_t scratch_size = (kFewRows + kColumns) * depth + kFewRows * width;
  for_each_row(cpu, experts, scratch_size, [&](int64_t expert, float* scratch) {
    const int64_t rows = counts[expert];
    if (rows == 0 || rows > kFewRows) return;
    const float *in[kFewRows], *right[kColumns];
    float *columns = scratch + kFewRows * depth, *results = columns + kColumns * depth;
    for (int64_t r = 0; r < rows; ++r) in[r] = left.read(starts[expert] + r, depth, scratch + r * depth);
    for (int64_t column = 0; column < width; column += kColumns) {
      for (int c = 0; c < kColumns; ++c)  // A last tile that overhangs repeats a column.
        right[c] = weights.read(expert * width + std::min(column + c, width - 1), depth, columns + c * depth);
      const uintptr_t upcoming = reinterpret_cast<uintptr_t>(weights.row<char>(expert * width + column)) + 4096;
      float tile[kFewRows][kColumns];
      for (int64_t r = 0; r < rows; r += kRowsAtOnce) {
        if (rows - r >= 4)
          dot_tile<4>(in + r, right, depth, upcoming, tile + r);
        else if (rows - r == 3)
          dot_tile<3>(in + r, right, depth, upcoming, tile + r);
        else if (rows - r == 2)
          dot_tile<2>(in + r, right, depth, upcoming, tile + r);
        else
          dot_tile<1>(in + r, right, depth, upcoming, tile + r);
      }
      for (int64_t r = 0; r < rows; ++r)
        for (int c = 0; c < kColumns; ++c) results[r * width + std::min(column + c, width - 1)] = tile[r][c];
    }
    for (int64_t r = 0; r < rows; ++r) out.write(starts[expert] + r, width, results + r * width);
  });
}

// Does what gemm_few_rows does, for `weights` that hold `depth` rows for each expert, as the backward pass sees them.
inline void gemm_few_rows_by_depth(Cpu cpu, Matrix left, Matrix weights, const std::vector<int64_t>& counts, Matrix out,
                                   int64_t depth, int64_t width) {
  const std::vector<int64_t> starts = starts_of(counts, std::min(left.rows, out.rows), weights, depth);
  for_each_row(cpu, counts.size(), kFewRowsBackward * (depth + width) + width, [&](int64_t expert, float* scratch) {
    const int64_t rows = counts[expert];
    if (rows == 0 || rows > kFewRowsBackward) return;
    const float* in[kFewRowsBackward];
    float *results = scratch + kFewRowsBackward * depth, *spare = results + kFewRowsBackward * width;
    for (int64_t r = 0; r < rows; ++r) in[r] = left.read(starts[expert] + r, depth, scratch + r * depth);
    std::fill_n(results, rows * width, 0.0f);
    for (int64_t k = 0; k < depth; ++k) {
      const float* of_weights = weights.read(expert * depth + k, width, spare);
      for (int64_t r = 0; r < rows; ++r) add_multiple(results + r * width, in[r][k], of_weights, width);
    }
    for (int64_t r = 0; r < rows; ++r) out.write(starts[expert] + r, width, results + r * width);
  });
}

// `out` holds `height` rows for each expert. Experts with more than kFewRowsBackward rows are left to the caller.
inline void weight_gradient_few_rows(Cpu cpu, Matrix left, Matrix right, const std::vector<int64_t>& counts, Matrix out,
                                     int64_t height, int64_t width, float scale, bool adds) {
  const std::vector<int64_t> starts = starts_of(counts, std::min(left.rows, right.rows), out, height);
  for_each_row(cpu, counts.size(), kFewRowsBackward * (height + width) + 2 * width,
               [&](int64_t expert, float* scratch) {
                 const int64_t rows = counts[expert];
                 if (rows > kFewRowsBackward || (rows == 0 && adds)) return;
                 const float *lefts[kFewRowsBackward], *rights[kFewRowsBackward];
                 for (int64_t r = 0; r < rows; ++r) {
                   lefts[r] = left.read(starts[expert] + r, height, scratch + r * (height + width));
                   rights[r] = right.read(starts[expert] + r, width, scratch + r * (height + width) + height);
                 }
                 float *sum = scratch + kFewRowsBackward * (height + width), *spare = sum + width;
                 for (int64_t i = 0; i < height; ++i) {
                   if (adds)
                     std::memcpy(sum, out.read(expert * height + i, width, spare), width * 4);
                   else
                     std::fill_n(sum, width, 0.0f);
                   for (int64_t r = 0; r < rows; ++r) add_multiple(sum, scale * lefts[r][i], rights[r], width);
                   out.write(expert * height + i, width, sum);
                 }
               });
}

}  // namespace moe_comm
