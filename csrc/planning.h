// Counting and permuting rows by destination. kernels/interface.py has their contracts.
// These kernels touch only k integers in each row, so one thread is enough for them.
#pragma once

#include <vector>

#include "matrix.h"

namespace moe_comm {

struct Buckets {
  int64_t first, width, count, skip;
};

// Calls visit(row, column, bucket, is_new) for each id that falls in a bucket. `is_new` is false when an
// earlier id of the same row fell there too.
template <class Visit>
void for_each_choice(Matrix ids, int64_t top_k, Buckets buckets, const Visit& visit) {
  std::vector<int32_t> bucket_of(buckets.width * buckets.count);  // A table is faster than dividing.
  for (size_t i = 0; i < bucket_of.size(); ++i) bucket_of[i] = i / buckets.width;
  std::vector<int64_t> last_row(buckets.count, -1);
  for (int64_t row = 0; row < ids.rows; ++row) {
    for (int64_t column = 0; column < top_k; ++column) {
      const uint64_t offset = ids.row<int32_t>(row)[column] - buckets.first;
      if (offset >= bucket_of.size() || bucket_of[offset] == buckets.skip) continue;
      const int32_t bucket = bucket_of[offset];
      visit(row, column, bucket, last_row[bucket] != row);
      last_row[bucket] = row;
    }
  }
}

// Fills `counts`, [slices, 2, buckets], with each bucket's rows and ids in each slice of `step` rows.
inline void count(Matrix ids, int64_t top_k, Buckets buckets, int64_t step, int64_t slices, int32_t* counts) {
  if (ids.rows > step * slices) throw std::out_of_range("the slices do not cover every row");
  std::fill_n(counts, slices * 2 * buckets.count, 0);
  for_each_choice(ids, top_k, buckets, [&](int64_t row, int64_t, int32_t bucket, bool is_new) {
    int32_t* slice = counts + row / step * 2 * buckets.count;
    slice[bucket] += is_new;
    slice[buckets.count + bucket] += 1;
  });
}

inline void permute(Matrix ids, int64_t top_k, Buckets buckets, int64_t size, int64_t spacing, Matrix gates,
                    int32_t* index, int32_t* scatter_index, int32_t* offsets, float* permuted_gates) {
  std::vector<int32_t> counts(2 * buckets.count);
  count(ids, top_k, buckets, std::max<int64_t>(ids.rows, 1), 1, counts.data());
  int64_t total = 0;
  for (int64_t bucket = 0; bucket < buckets.count; ++bucket) {
    const int64_t start = spacing ? spacing * (bucket - (buckets.skip >= 0 && bucket > buckets.skip)) : total;
    if (start + counts[bucket] > size || (spacing && counts[bucket] > spacing))
      throw std::out_of_range("bucket " + std::to_string(bucket) + " has no room for its " +
                              std::to_string(counts[bucket]) + " rows");
    offsets[bucket] = start;  // The offset grows to the bucket's end as rows are placed.
    total += counts[bucket];
  }
  std::fill_n(index, size, -1);
  std::fill_n(scatter_index, ids.rows * top_k, -1);
  if (permuted_gates) std::fill_n(permuted_gates, size, 0.0f);
  for_each_choice(ids, top_k, buckets, [&](int64_t row, int64_t column, int32_t bucket, bool is_new) {
    if (!is_new) return;
    const int32_t position = scatter_index[row * top_k + column] = offsets[bucket]++;
    index[position] = row;
    if (permuted_gates) permuted_gates[position] = gates.row<float>(row)[column];
  });
}

}  // namespace moe_comm
