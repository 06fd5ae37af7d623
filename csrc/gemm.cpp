// This file is compiled apart, because it alone may use fused multiply-adds, which double its speed.
#include "gemm.h"

#include "tiles.h"

namespace moe_comm {
namespace {

// A task takes up to this many of an expert's rows, and reads or decodes the expert's matrix once.
constexpr int64_t kTaskRows = 256;
// A panel of this many rows stays in a near cache while all of a task's rows are multiplied by it.
constexpr int64_t kPanelRows = 16;

struct Task {
  int64_t expert, start, rows;
};

// Returns each expert's first row. Throws unless all of them lie within `rows` rows, and `stack` has a matrix for each.
std::vector<int64_t> starts_of(const std::vector<int64_t>& counts, int64_t rows, const Stack& stack) {
  const int64_t experts = counts.size();
  std::vector<int64_t> starts(experts + 1);
  for (int64_t expert = 0; expert < experts; ++expert) {
    if (counts[expert] < 0 || counts[expert] > rows - starts[expert])
      throw std::out_of_range("the counts do not fit " + std::to_string(rows) + " rows");
    starts[expert + 1] = starts[expert] + counts[expert];
  }
  if (experts * (stack.packing ? 1 : stack.height) > stack.data.rows)
    throw std::out_of_range("there are more counts than experts");
  return starts;
}

std::vector<Task> tasks_of(const Groups& groups, int64_t rows, const Stack& stack) {
  const std::vector<int64_t> starts = starts_of(groups.counts, rows, stack);
  std::vector<Task> tasks;
  for (int64_t expert = 0; expert < static_cast<int64_t>(groups.counts.size()); ++expert) {
    if (groups.counts[expert] > groups.most) continue;
    for (int64_t start = starts[expert]; start < starts[expert + 1]; start += kTaskRows)
      tasks.push_back({expert, start, std::min(kTaskRows, starts[expert + 1] - start)});
  }
  return tasks;
}

// Returns the scratch for a panel, a row of scales, and the longest task's operands and results.
int64_t scratch_for(const std::vector<Task>& tasks, const Stack& stack) {
  int64_t rows = 0;
  for (const Task& task : tasks) rows = std::max(rows, task.rows);
  return (kPanelRows + 1) * stack.width + rows * (stack.width + stack.height);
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

Upcoming rows_from(Matrix matrix, int64_t start, int64_t rows) {
  return {reinterpret_cast<uintptr_t>(matrix.data) + start * matrix.stride, rows * matrix.stride};
}

// Returns what to fetch while a task works on the panel of `rows` rows from `row` on. A factor that is a single panel
// is small beside the task's rows of `wide`, so those are fetched a little ahead.
Upcoming upcoming(const Stack& stack, Task task, int64_t row, int64_t rows, Matrix wide) {
  if (stack.height <= kPanelRows) return rows_from(wide, task.start + 2 * kTileRows, task.rows);
  constexpr int64_t kLeastLead = 6144;  // Memory takes about as long to answer as using this many bytes does.
  const int64_t stride = stack.packing ? stack.packing->row_bytes() : stack.data.stride;
  const char* matrix = stack.data.row<char>(stack.packing ? task.expert : task.expert * stack.height);
  return {reinterpret_cast<uintptr_t>(matrix) + row * stride + std::max(rows * stride, kLeastLead), rows * stride};
}

}  // namespace

void contract(Cpu cpu, Matrix left, Stack stack, const Groups& groups, Matrix out) {
  const std::vector<Task> tasks = tasks_of(groups, std::min(left.rows, out.rows), stack);
  const int64_t depth = stack.width, width = stack.height;
  for_each_task(cpu, tasks.size(), scratch_for(tasks, stack), [&](int64_t task, float* scratch, auto lanes) {
    const auto [expert, start, rows] = tasks[task];
    float *for_left = scratch + (kPanelRows + 1) * depth, *for_out = for_left + rows * depth;
    const Panel in = read(left, start, rows, depth, for_left), results = draft(out, start, width, for_out);
    // A single tile of rows reads a panel only once. Short panels then let converting overlap with fetching.
    const int64_t panel_rows = rows < kTileRows ? kTileColumns<lanes> : kPanelRows;
    for (int64_t column = 0; column < width; column += panel_rows) {
      const int64_t columns = std::min(panel_rows, width - column);
      const Panel panel = read_panel(stack, expert, column, columns, left.format, scratch);
      const Upcoming next = upcoming(stack, tasks[task], column, columns, left);
      dot_products<lanes>(in, panel, rows, columns, depth, results.from(0, column), next);
    }
    write(out, start, rows, width, results);
  });
}

void expand(Cpu cpu, Matrix left, Stack stack, const Groups& groups, Matrix out, bool adds) {
  const std::vector<Task> tasks = tasks_of(groups, std::min(left.rows, out.rows), stack);
  const int64_t depth = stack.height, width = stack.width;
  for_each_task(cpu, tasks.size(), scratch_for(tasks, stack), [&](int64_t task, float* scratch, auto lanes) {
    const auto [expert, start, rows] = tasks[task];
    float *for_out = scratch + (kPanelRows + 1) * width, *for_left = for_out + rows * width;
    const Panel sums = adds ? read(out, start, rows, width, for_out) : cleared(out, start, rows, width, for_out);
    const Panel in = read(left, start, rows, depth, for_left);
    for (int64_t k = 0; k < depth; k += kPanelRows) {
      const int64_t steps = std::min(kPanelRows, depth - k);
      const Panel panel = read_panel(stack, expert, k, steps, left.format, scratch);
      const Upcoming next = upcoming(stack, tasks[task], k, steps, out);
      add_product<lanes>({in.data + k, in.stride, 1}, panel, rows, width, steps, sums, next);
    }
    write(out, start, rows, width, sums);
  });
}

void weight_gradient(Cpu cpu, Matrix left, Matrix right, const Groups& groups, Stack out, float scale, bool adds) {
  constexpr int64_t kBand = 24;  // So many rows of the gradient stay in a near cache while they are summed.
  const std::vector<int64_t> starts = starts_of(groups.counts, std::min(left.rows, right.rows), out);
  const int64_t height = out.height, width = out.width;
  const int64_t scratch_size = (kBand + kPanelRows) * width + kPanelRows * kBand;
  for_each_task(cpu, groups.counts.size(), scratch_size, [&](int64_t expert, float* scratch, auto lanes) {
    const int64_t count = groups.counts[expert];
    if (count > groups.most || (count == 0 && adds)) return;
    float *for_right = scratch + kBand * width, *scaled = for_right + kPanelRows * width;
    for (int64_t top = 0; top < height; top += kBand) {
      const int64_t band = std::min(kBand, height - top), first = expert * height + top;
      const Panel sums =
          adds ? read(out.data, first, band, width, scratch) : cleared(out.data, first, band, width, scratch);
      for (int64_t start = starts[expert]; start < starts[expert + 1]; start += kPanelRows) {
        const int64_t rows = std::min(kPanelRows, starts[expert + 1] - start);
        const Matrix of_left = {left.data + left.row_bytes(top), left.rows, left.stride, left.format};
        for (int64_t r = 0; r < rows; ++r) {
          const float* values = of_left.read(start + r, band, scaled + r * band);
          for (int64_t i = 0; i < band; ++i) scaled[r * band + i] = scale * values[i];
        }
        const Panel panel = read(right, start, rows, width, for_right);
        add_product<lanes>({scaled, 1, band}, panel, band, width, rows, sums, rows_from(right, start + rows, rows));
      }
      write(out.data, first, band, width, sums);
    }
  });
}

}  // namespace moe_comm
