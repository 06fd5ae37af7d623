// Runs a loop body on several threads, compiled once per instruction set.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <type_traits>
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
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? kAvx2 : kBaseline;
}
#define MOE_COMM_TARGET(features) __attribute__((target(features), flatten))
#else
inline int best_instruction_set() { return kBaseline; }
#define MOE_COMM_TARGET(features) __attribute__((flatten))
#endif

// The number of floats in a vector register, as a constant.
template <int count>
using Width = std::integral_constant<int, count>;

// `flatten` inlines the whole body, so each copy is vectorised for its own target.
template <class Body>
MOE_COMM_TARGET("avx512f,avx512bw,avx512vl,avx512dq,fma")
void run_avx512(const Body& body, int64_t begin, int64_t end, float* scratch) {
  for (int64_t task = begin; task < end; ++task) body(task, scratch, Width<16>{});
}

template <class Body>
MOE_COMM_TARGET("avx2,fma")
void run_avx2(const Body& body, int64_t begin, int64_t end, float* scratch) {
  for (int64_t task = begin; task < end; ++task) body(task, scratch, Width<8>{});
}

template <class Body>
__attribute__((flatten)) void run_baseline(const Body& body, int64_t begin, int64_t end, float* scratch) {
  for (int64_t task = begin; task < end; ++task) body(task, scratch, Width<4>{});
}

// Calls body(task, scratch, width) for every task, with `scratch_size` floats that no other thread uses, and the
// `Width` of the instruction set. The body must not throw.
template <class Body>
void for_each_task(Cpu cpu, int64_t tasks, int64_t scratch_size, const Body& body) {
  constexpr int64_t kElementsPerThread = 32768;  // Fewer elements are not worth waking a thread for.
  static const int best = best_instruction_set();
  const int set = std::min(cpu.instruction_set, best);
  const int64_t wanted = std::min(tasks, tasks * scratch_size / kElementsPerThread);
  const int parts = static_cast<int>(std::clamp<int64_t>(wanted, 1, std::max(cpu.threads, 1)));
  // Each thread's scratch starts on a cache line of its own.
  constexpr int64_t kLineFloats = 16;
  const int64_t spacing = (scratch_size / kLineFloats + 1) * kLineFloats;
  const std::unique_ptr<float[]> memory(new float[parts * spacing + kLineFloats]);
  float* scratch = memory.get() + -(reinterpret_cast<uintptr_t>(memory.get()) / sizeof(float)) % kLineFloats;
  // The team always has torch's size. With another size, OpenMP would stop and restart the threads that both share.
#pragma omp parallel for num_threads(cpu.threads) if (parts > 1)
  for (int part = 0; part < parts; ++part) {
    const int64_t begin = tasks * part / parts, end = tasks * (part + 1) / parts;
    float* own = scratch + part * spacing;
    if (set == kAvx512)
      run_avx512(body, begin, end, own);
    else if (set == kAvx2)
      run_avx2(body, begin, end, own);
    else
      run_baseline(body, begin, end, own);
  }
}

// Calls body(row, scratch) for every row, as `for_each_task` does.
template <class Body>
void for_each_row(Cpu cpu, int64_t rows, int64_t scratch_size, const Body& body) {
  for_each_task(cpu, rows, scratch_size, [&](int64_t row, float* scratch, auto) { body(row, scratch); });
}

}  // namespace moe_comm
