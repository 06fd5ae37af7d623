// Runs a loop body on several threads, compiled once per instruction set.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace moe_comm {

enum InstructionSet { kBaseline, kAvx2, kAvx512 };

// The threads and the instructions that a call may use.
struct Cpu {
  int threads;
  int instruction_set;
};

#if defined(__x86_64__)
inline int best_instruction_set() {
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq"))
    return kAvx512;
  return __builtin_cpu_supports("avx2") ? kAvx2 : kBaseline;
}
#define MOE_COMM_TARGET(features) __attribute__((target(features), flatten))
#else
inline int best_instruction_set() { return kBaseline; }
#define MOE_COMM_TARGET(features) __attribute__((flatten))
#endif

// `flatten` inlines the whole body, so each copy is vectorised for its own target.
template <class Body>
MOE_COMM_TARGET("avx512f,avx512bw,avx512vl,avx512dq")
void run_avx512(const Body& body, int64_t begin, int64_t end, float* scratch) {
  for (int64_t row = begin; row < end; ++row) body(row, scratch);
}

template <class Body>
MOE_COMM_TARGET("avx2")
void run_avx2(const Body& body, int64_t begin, int64_t end, float* scratch) {
  for (int64_t row = begin; row < end; ++row) body(row, scratch);
}

template <class Body>
__attribute__((flatten)) void run_baseline(const Body& body, int64_t begin, int64_t end, float* scratch) {
  for (int64_t row = begin; row < end; ++row) body(row, scratch);
}

// Calls body(row, scratch) for every row, with `scratch_size` floats that no other thread uses.
// The body must not throw.
template <class Body>
void for_each_row(Cpu cpu, int64_t rows, int64_t scratch_size, const Body& body) {
  constexpr int64_t kElementsPerThread = 32768;  // Fewer elements are not worth waking a thread for.
  static const int best = best_instruction_set();
  const int set = std::min(cpu.instruction_set, best);
  const int64_t wanted = rows * scratch_size / kElementsPerThread;
  const int parts = static_cast<int>(std::clamp<int64_t>(wanted, 1, std::max(cpu.threads, 1)));
  const int64_t spacing = scratch_size + 16;  // The gap keeps threads off each other's cache lines.
  std::vector<float> scratch(parts * spacing);
  // The team always has torch's size. With another size, OpenMP would stop and restart the threads that both share.
#pragma omp parallel for num_threads(cpu.threads) if (parts > 1)
  for (int part = 0; part < parts; ++part) {
    const int64_t begin = rows * part / parts, end = rows * (part + 1) / parts;
    float* own = scratch.data() + part * spacing;
    if (set == kAvx512)
      run_avx512(body, begin, end, own);
    else if (set == kAvx2)
      run_avx2(body, begin, end, own);
    else
      run_baseline(body, begin, end, own);
  }
}

}  // namespace moe_comm
