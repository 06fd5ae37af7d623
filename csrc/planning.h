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

struct Destinations {
  int64_t ranks, per_node, slots, own_slots, loads;
};

enum Column { kNodeRows, kExpertRows, kOwnExpertRows, kRankRows };

// Fills `out`, [ranks, width], with the message of counts.
inline void count_message(const std::vector<int32_t>& header, Matrix ids, const int32_t* given_ids, int64_t top_k,
                          Destinations to, int64_t step, int64_t slices, int32_t* out, int64_t width) {
  const int64_t columns = kRankRows + to.per_node, loads_start = header.size() + 2;
  const int64_t table_start = loads_start + to.loads;
  if (width != table_start + slices * columns) throw std::invalid_argument("the message has the wrong width");
  if (slices && ids.rows > step * slices) throw std::out_of_range("the slices do not cover every row");
  std::fill_n(out, to.ranks * width, 0);
  std::copy(header.begin(), header.end(), out);
  int32_t &lowest = out[header.size()], &highest = out[header.size() + 1];
  for (int64_t i = 0; i < ids.rows * top_k; ++i) {
    lowest = std::min(lowest, given_ids[i]);
    highest = std::max(highest, given_ids[i]);
  }
  if (to.loads) {
    const Buckets parts{0, to.ranks * to.slots / to.loads, to.loads, -1};
    for_each_choice(ids, top_k, parts, [&](int64_t, int64_t, int32_t part, bool) { out[loads_start + part] += 1; });
  }
  for (int64_t rank = 1; rank < to.ranks; ++rank) std::copy_n(out, table_start, out + rank * width);
  if (!slices) return;

  // The counts that a node's ranks share go to the row of its first rank, and are then copied to the others.
  const auto cells = [&](int64_t rank, int64_t slice) { return out + rank * width + table_start + slice * columns; };
  std::vector<int64_t> last_row(to.ranks / to.per_node, -1);
  for_each_choice(ids, top_k, {0, to.slots, to.ranks, -1}, [&](int64_t row, int64_t column, int32_t rank, bool is_new) {
    const int64_t slice = row / step, node = rank / to.per_node, leader = node * to.per_node;
    cells(rank, slice)[kExpertRows] += 1;
    cells(rank, slice)[kOwnExpertRows] += ids.row<int32_t>(row)[column] < rank * to.slots + to.own_slots;
    cells(leader, slice)[kRankRows + rank - leader] += is_new;
    cells(leader, slice)[kNodeRows] += last_row[node] != row;
    last_row[node] = row;
  });
  for (int64_t rank = 0; rank < to.ranks; ++rank) {
    for (int64_t slice = 0; slice < slices && rank % to.per_node; ++slice) {
      const int32_t* shared = cells(rank - rank % to.per_node, slice);
      cells(rank, slice)[kNodeRows] = shared[kNodeRows];
      std::copy_n(shared + kRankRows, to.per_node, cells(rank, slice) + kRankRows);
    }
  }
}

// Orders the rows of all `ids`, one matrix after another. `gates` has a matrix for each of them, or is empty.
inline void permute(const std::vector<Matrix>& ids, int64_t top_k, Buckets buckets, int64_t size, int64_t spacing,
                    const std::vector<Matrix>& gates, int32_t* index, int32_t* scatter_index, int32_t* offsets,
                    float* permuted_gates) {
  std::vector<int32_t> counts(buckets.count);
  for (const Matrix& part : ids)
    for_each_choice(part, top_k, buckets,
                    [&](int64_t, int64_t, int32_t bucket, bool is_new) { counts[bucket] += is_new; });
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
  if (!gates.empty()) std::fill_n(permuted_gates, size, 0.0f);
  int64_t first_row = 0;
  for (size_t part = 0; part < ids.size(); first_row += ids[part++].rows) {
    std::fill_n(scatter_index + first_row * top_k, ids[part].rows * top_k, -1);
    for_each_choice(ids[part], top_k, buckets, [&](int64_t row, int64_t column, int32_t bucket, bool is_new) {
      if (!is_new) return;
      const int32_t position = scatter_index[(first_row + row) * top_k + column] = offsets[bucket]++;
      index[position] = first_row + row;
      if (!gates.empty()) permuted_gates[position] = gates.at(part).row<float>(row)[column];
    });
  }
}

}  // namespace moe_comm
