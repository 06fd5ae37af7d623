// Grouped GEMMs in which one side is too short for a BLAS to do well: those with LoRA's factors, and those of a few
// rows with a packed matrix. kernels/interface.py has their contracts.
#pragma once

#include <optional>
#include <vector>

#include "matrix.h"
#include "packed.h"
#include "parallel.h"

namespace moe_comm {

// A packed matrix is decoded inside the GEMM for an expert with up to this many rows. With more, decoding it for a BLAS
// costs little beside the product.
constexpr int64_t kFewRowsPacked = 96;

// A matrix of `height` rows of `width` for each expert. `data` has those rows, or with a packing a row for each expert.
struct Stack {
  Matrix data;
  int64_t height, width;
  std::optional<Packing> packing;
};

// Sets the next `counts[e]` rows of `out` to those of `left` times the transpose of expert e's matrix.
void contract(Cpu cpu, Matrix left, Stack stack, const std::vector<int64_t>& counts, Matrix out);

// Sets the next `counts[e]` rows of `out` to those of `left` times expert e's matrix, or adds that to them.
void expand(Cpu cpu, Matrix left, Stack stack, const std::vector<int64_t>& counts, Matrix out, bool adds);

// Sets expert e's matrix in `out` to `scale * left.T @ right` over the next `counts[e]` rows, or adds that to it.
void factor_gradient(Cpu cpu, Matrix left, Matrix right, const std::vector<int64_t>& counts, Stack out, float scale,
                     bool adds);

}  // namespace moe_comm
