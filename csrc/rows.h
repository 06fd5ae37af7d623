// The kernels that gather rows, and that sum them. kernels/interface.py has their contracts.
#pragma once

#include "matrix.h"
#include "parallel.h"

namespace moe_comm {

// Asks for a row's first cache lines. The processor cannot guess where a row starts, but prefetches the rest itself.
inline void prefetch_row(const Matrix& matrix, int64_t index) {
  for (int64_t byte = 0; byte < std::min<int64_t>(matrix.stride, 512); byte += 64)
    __builtin_prefetch(matrix.row<char>(index) + byte);
}

inline void gather(Cpu cpu, Matrix local, Matrix remote, const int32_t* index, Matrix out, int64_t width) {
  check_indices(index, out.rows, local.rows + remote.rows);
  for_each_row(cpu, out.rows, width, [=](int64_t row, float* scratch) {
    if (index[row] < 0) {
      std::memset(out.row<char>(row), 0, out.row_bytes(width));
      return;
    }
    const bool is_local = index[row] < local.rows;
    const Matrix& source = is_local ? local : remote;
    const int64_t from = is_local ? index[row] : index[row] - local.rows;
    if (source.format == out.format)
      std::memcpy(out.row<char>(row), source.row<char>(from), out.row_bytes(width));
    else
      out.write(row, width, source.read(from, width, out.draft(row, scratch)));
  });
}

// Gathers rows of `width` 32-bit values, such as expert ids or gates, and writes `padding` for an index of -1.
inline void gather_words(Matrix local, Matrix remote, const int32_t* index, Matrix out, int64_t width,
                         int32_t padding) {
  check_indices(index, out.rows, local.rows + remote.rows);
  for (int64_t row = 0; row < out.rows; ++row) {
    const int64_t from = index[row];
    if (from < 0)
      std::fill_n(out.row<int32_t>(row), width, padding);
    else if (from < local.rows)
      std::memcpy(out.row<char>(row), local.row<char>(from), width * 4);
    else
      std::memcpy(out.row<char>(row), remote.row<char>(from - local.rows), width * 4);
  }
}

// Gives each choice the value of the expert row that it led to, or zero, plus its value in `addend`.
inline void gather_by_choice(const float* source, int64_t source_rows, const int32_t* scatter_index, int64_t top_k,
                             Matrix addend, Matrix out) {
  check_indices(scatter_index, out.rows * top_k, source_rows);
  for (int64_t row = 0; row < out.rows; ++row) {
    for (int64_t column = 0; column < top_k; ++column) {
      const int32_t position = scatter_index[row * top_k + column];
      const float value = position < 0 ? 0.0f : source[position];
      out.row<float>(row)[column] = addend.rows > 0 ? value + addend.row<float>(row)[column] : value;
    }
  }
}

inline void gather_sum(Cpu cpu, Matrix source, const int32_t* scatter_index, int64_t top_k, Matrix addend, Matrix out,
                       int64_t width) {
  check_indices(scatter_index, out.rows * top_k, source.rows);
  for_each_row(cpu, out.rows, 2 * width, [=](int64_t row, float* scratch) {
    float* __restrict sum = scratch;
    float* spare = scratch + width;
    for (int64_t column = 0; column < top_k && row + 1 < out.rows; ++column)
      if (const int32_t next = scatter_index[(row + 1) * top_k + column]; next >= 0) prefetch_row(source, next);
    if (addend.rows > 0)
      std::memcpy(sum, addend.read(row, width, spare), width * 4);
    else
      std::memset(sum, 0, width * 4);
    for (int64_t column = 0; column < top_k; ++column) {
      const int32_t position = scatter_index[row * top_k + column];
      if (position < 0) continue;
      const float* __restrict term = source.read(position, width, spare);
      for (int64_t i = 0; i < width; ++i) sum[i] += term[i];
    }
    out.write(row, width, sum);
  });
}

}  // namespace moe_comm
