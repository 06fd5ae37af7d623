// Grouped GEMMs in which one side is short: an expert's rows, or LoRA's rank. A BLAS would first repack the operands,
// which costs as much as using them. kernels/interface.py has the contracts.
#pragma once

#include <optional>
#include <vector>

#include "matrix.h"
#include "packed.h"
#include "parallel.h"

namespace moe_comm {

// A matrix of `height` rows of `width` for each expert. `data` has those rows, or with a packing a row for each expert.
struct Stack {
  Matrix data;
  int64_t height, width;
  std::optional<Packing> packing;
};

// Expert e has the next `counts[e]` rows. One that has more than `most` is left to the caller.
struct Groups {
  std::vector<int64_t> counts;
  int64_t most;
};

// Sets each expert's rows of `out` to those of `left` times the transpose of its matrix.
void contract(Cpu cpu, Matrix left, Stack stack, const Groups& groups, Matrix out);

// Sets each expert's rows of `out` to those of `left` times its matrix, or adds that to them.
void expand(Cpu cpu, Matrix left, Stack stack, const Groups& groups, Matrix out, bool adds);

// Sets each expert's matrix in `out` to `scale * left.T @ right` over its rows, or adds that to it.
void weight_gradient(Cpu cpu, Matrix left, Matrix right, const Groups& groups, Stack out, float scale, bool adds);

}  // namespace moe_comm
