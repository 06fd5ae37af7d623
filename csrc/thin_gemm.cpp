// This file is compiled apart, because it alone may use fused multiply-adds, which double its speed.
#include "thin_gemm.h"

#include "gemm.h"
#include "tiles.h"

namespace moe_comm {
namespace {

// A task takes this many of an expert's rows, so that a packed matrix is decoded only once.
constexpr int64_t kTaskRows = kFewRowsPacked;
// A panel of this many rows stays in a near cache while all of a task's rows are multiplied by it.
constexpr int64_t kPanelRows = 16;

struct Task {
  int64_t expert, start, rows;
};

std::vector<int64_t> starts_of(const std::vector<int64_t>& counts, int64_t rows, const Stack& stack) {
  return starts_of(counts, rows, stack.data, stack.packing ? 1 : stack.height);
}

// Leaves out the experts that have too many rows for a packed stack.
std::vector<Task> tasks_of(const std::vector<int64_t>& counts, int64_t rows, const Stack& stack) {
  const std::vector<int64_t> starts = starts_of(counts, rows, stack);
  std::vector<Task> tasks;
  for (int64_t expert = 0; expert < static_cast<int64_t>(counts.size()); ++expert) {
    if (stack.packing && counts[expert] > kFewRowsPacked) continue;
    for (int64_t start = starts[expert]; start < starts[expert + 1]; start += kTaskRows)
      tasks.push_back({expert, start, std::min(kTaskRows, starts[expert + 1] - start)});
  }
  return tasks;
}

// Returns where to build some rows of `matrix`, which is in place if they are fp32.
Panel draft(Matrix matrix, int64_t start, int64_t width, float* scratch) {
  return matrix.format == kFloat32 ? Panel{matrix.row<float>(start), matrix.stride / 4} : Panel{scratch, width};
}

Panel read(Matrix matrix, int64_t start, int64_t rows, int64_t width, float* scratch) {
  for (int64_t r = 0; r < rows; ++r) matrix.read(start + r, width, scratch + r * width);
  return draft(matrix, start, width, scratch);
}

Panel cleared(Matrix matrix, int64_t start, int64_t rows, int64_t width, float* scratch) {
  const Panel panel = draft(matrix, start, width, scratch);
  for (int64_t r = 0; r < rows; ++r) std::fill_n(panel.from(r, 0).data, width, 0.0f);
  return panel;
}

void write(Matrix matrix, int64_t start, int64_t rows, int64_t width, Panel values) {
  for (int64_t r = 0; r < rows; ++r) matrix.write(start + r, width, values.from(r, 0).data);
}

int64_t panel_scratch(const Stack& stack) { return (kPanelRows + 1) * stack.width; }

// Returns some rows of an expert's matrix. Packed ones are rounded to `format`, as they would be for a BLAS.
Panel read_panel(const Stack& stack, int64_t expert, int64_t start, int64_t rows, int format, float* scratch) {
  if (!stack.packing) return read(stack.data, expert * stack.height + start, rows, stack.width, scratch);
  const Panel panel = {scratch, stack.width};
  float* spare = scratch + kPanelRows * stack.width;
  for (int64_t r = 0; r < rows; ++r)
    stack.packing->decode_row(stack.data.row<uint8_t>(expert), start + r, panel.from(r, 0).data, spare);
  if (format == kBFloat16)
    for (int64_t i = 0; i < rows * stack.width; ++i) scratch[i] = from_bits(uint32_t{to_bfloat16(scratch[i])} << 16);
  return panel;
}

}  // namespace

void contract(Cpu cpu, Matrix left, Stack stack, const std::vector<int64_t>& counts, Matrix out) {
  const std::vector<Task> tasks = tasks_of(counts, std::min(left.rows, out.rows), stack);
  const int64_t depth = stack.width, width = stack.height;
  const int64_t scratch_size = kTaskRows * (depth + width) + panel_scratch(stack);
  for_each_task(cpu, tasks.size(), scratch_size, [&](int64_t task, float* scratch, auto lanes) {
    const auto [expert, start, rows] = tasks[task];
    const Panel in = read(left, start, rows, depth, scratch);
    const Panel results = draft(out, start, width, scratch + kTaskRows * depth);
    for (int64_t column = 0; column < width; column += kPanelRows) {
      const int64_t columns = std::min(kPanelRows, width - column);
      const Panel panel =
          read_panel(stack, expert, column, columns, left.format, scratch + kTaskRows * (depth + width));
      dot_products<lanes>(in, panel, rows, columns, depth, results.from(0, column));
    }
    write(out, start, rows, width, results);
  });
}

void expand(Cpu cpu, Matrix left, Stack stack, const std::vector<int64_t>& counts, Matrix out, bool adds) {
  const std::vector<Task> tasks = tasks_of(counts, std::min(left.rows, out.rows), stack);
  const int64_t depth = stack.height, width = stack.width;
  const int64_t scratch_size = kTaskRows * (depth + width) + panel_scratch(stack);
  for_each_task(cpu, tasks.size(), scratch_size, [&](int64_t task, float* scratch, auto lanes) {
    const auto [expert, start, rows] = tasks[task];
    const Panel sums = adds ? read(out, start, rows, width, scratch) : cleared(out, start, rows, width, scratch);
    const Panel in = read(left, start, rows, depth, scratch + kTaskRows * width);
    for (int64_t k = 0; k < depth; k += kPanelRows) {
      const int64_t steps = std::min(kPanelRows, depth - k);
      const Panel panel = read_panel(stack, expert, k, steps, left.format, scratch + kTaskRows * (depth + width));
      add_product<lanes>({in.data + k, in.stride, 1}, panel, rows, width, steps, sums);
    }
    write(out, start, rows, width, sums);
  });
}

void factor_gradient(Cpu cpu, Matrix left, Matrix right, const std::vector<int64_t>& counts, Stack out, float scale,
                     bool adds) {
  const std::vector<int64_t> starts = starts_of(counts, std::min(left.rows, right.rows), out);
  const int64_t height = out.height, width = out.width;
  const int64_t scratch_size = height * width + kPanelRows * (width + height);
  for_each_task(cpu, counts.size(), scratch_size, [&](int64_t expert, float* scratch, auto lanes) {
    if (adds && counts[expert] == 0) return;
    const int64_t first = expert * height;
    const Panel sums =
        adds ? read(out.data, first, height, width, scratch) : cleared(out.data, first, height, width, scratch);
    float *of_right = scratch + height * width, *scaled = of_right + kPanelRows * width;
    for (int64_t start = starts[expert]; start < starts[expert + 1]; start += kPanelRows) {
      const int64_t rows = std::min(kPanelRows, starts[expert + 1] - start);
      for (int64_t r = 0; r < rows; ++r) {
        const float* values = left.read(start + r, height, scaled + r * height);
        for (int64_t i = 0; i < height; ++i) scaled[r * height + i] = scale * values[i];
      }
      add_product<lanes>({scaled, 1, height}, read(right, start, rows, width, of_right), height, width, rows, sums);
    }
    write(out.data, first, height, width, sums);
  });
}

}  // namespace moe_comm
