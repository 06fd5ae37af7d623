// The Python bindings. Tensors arrive as addresses, after kernels/cpp_arguments.py has checked their shapes and types.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "activation.h"
#include "gemm.h"
#include "packed.h"
#include "planning.h"
#include "rows.h"

namespace nb = nanobind;
using namespace moe_comm;

namespace {

using Address = uintptr_t;
using CpuArg = std::tuple<int, int>;
using MatrixArg = std::tuple<Address, int64_t, int64_t, int>;
using BucketsArg = std::tuple<int64_t, int64_t, int64_t, int64_t>;
using DestinationsArg = std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t>;
using PackingArg = std::tuple<int, int, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, bool>;
using GroupsArg = std::tuple<std::vector<int64_t>, int64_t>;
using StackArg = std::tuple<MatrixArg, int64_t, int64_t, std::optional<PackingArg>>;
using ActivationArg = std::tuple<int, bool, std::optional<std::tuple<float, float, float, bool>>>;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

Cpu unpack(const CpuArg& arg) { return {std::get<0>(arg), std::get<1>(arg)}; }

Matrix unpack(const MatrixArg& arg) {
  const auto [address, rows, stride, format] = arg;
  return {at<char>(address), rows, stride, format};
}

Buckets unpack(const BucketsArg& arg) {
  const auto [first, width, count, skip] = arg;
  if (width < 1 || count < 1) throw std::invalid_argument("buckets need a positive width and count");
  return {first, width, count, skip};
}

std::vector<Matrix> unpack(const std::vector<MatrixArg>& args) {
  std::vector<Matrix> matrices;
  for (const MatrixArg& arg : args) matrices.push_back(unpack(arg));
  return matrices;
}

Destinations unpack(const DestinationsArg& arg) {
  const auto [ranks, per_node, slots, own_slots, loads] = arg;
  if (ranks < 1 || per_node < 1 || slots < 1 || loads < 0 || ranks % per_node || (loads && ranks * slots % loads))
    throw std::invalid_argument("the ranks must fill whole nodes, and the slots whole loads");
  return {ranks, per_node, slots, own_slots, loads};
}

Packing unpack(const PackingArg& arg) {
  const Packing packing = std::apply([](auto... fields) { return Packing{fields...}; }, arg);
  if (packing.block_rows < 1 || packing.block_columns < 1 || packing.parts < 1 || packing.rows % packing.parts)
    throw std::invalid_argument("a packing needs blocks of a positive size, and rows that fill whole parts");
  return packing;
}

Groups unpack(const GroupsArg& arg) { return {std::get<0>(arg), std::get<1>(arg)}; }

Stack unpack(const StackArg& arg) {
  const auto& [data, height, width, packing] = arg;
  return {unpack(data), height, width, packing ? std::optional(unpack(*packing)) : std::nullopt};
}

template <class Use>
void with_activation(const ActivationArg& arg, const Use& use) {
  const auto& [function, gated, given] = arg;
  std::optional<Clamp> clamp;
  if (given) clamp = std::apply([](auto... fields) { return Clamp{fields...}; }, *given);
  moe_comm::with_activation(function, gated, clamp, use);
}

}  // namespace

NB_MODULE(_native, module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  module.def("best_instruction_set", &best_instruction_set);
  module.def(
      "count",
      [](MatrixArg ids, int64_t top_k, BucketsArg buckets, int64_t step, int64_t slices, Address counts) {
        count(unpack(ids), top_k, unpack(buckets), step, slices, at<int32_t>(counts));
      },
      without_gil);
  module.def(
      "count_message",
      [](const std::vector<int32_t>& header, MatrixArg ids, Address given_ids, int64_t top_k, DestinationsArg to,
         int64_t step, int64_t slices, Address out, int64_t width) {
        count_message(header, unpack(ids), at<int32_t>(given_ids), top_k, unpack(to), step, slices, at<int32_t>(out),
                      width);
      },
      without_gil);
  module.def(
      "permute",
      [](const std::vector<MatrixArg>& ids, int64_t top_k, BucketsArg buckets, int64_t size, int64_t spacing,
         const std::vector<MatrixArg>& gates, Address index, Address scatter_index, Address offsets,
         Address permuted_gates) {
        permute(unpack(ids), top_k, unpack(buckets), size, spacing, unpack(gates), at<int32_t>(index),
                at<int32_t>(scatter_index), at<int32_t>(offsets), at<float>(permuted_gates));
      },
      without_gil);
  module.def(
      "gather",
      [](CpuArg cpu, MatrixArg local, MatrixArg remote, Address index, MatrixArg out, int64_t width) {
        gather(unpack(cpu), unpack(local), unpack(remote), at<int32_t>(index), unpack(out), width);
      },
      without_gil);
  module.def(
      "gather_words",
      [](MatrixArg local, MatrixArg remote, Address index, MatrixArg out, int64_t width, int32_t padding) {
        gather_words(unpack(local), unpack(remote), at<int32_t>(index), unpack(out), width, padding);
      },
      without_gil);
  module.def(
      "gather_by_choice",
      [](Address source, int64_t rows, Address scatter_index, int64_t top_k, MatrixArg addend, MatrixArg out) {
        gather_by_choice(at<float>(source), rows, at<int32_t>(scatter_index), top_k, unpack(addend), unpack(out));
      },
      without_gil);
  module.def(
      "gather_sum",
      [](CpuArg cpu, MatrixArg source, Address scatter_index, int64_t top_k, MatrixArg addend, MatrixArg out,
         int64_t width) {
        gather_sum(unpack(cpu), unpack(source), at<int32_t>(scatter_index), top_k, unpack(addend), unpack(out), width);
      },
      without_gil);
  module.def(
      "contract",
      [](CpuArg cpu, MatrixArg left, StackArg stack, const GroupsArg& groups, MatrixArg out) {
        contract(unpack(cpu), unpack(left), unpack(stack), unpack(groups), unpack(out));
      },
      without_gil);
  module.def(
      "expand",
      [](CpuArg cpu, MatrixArg left, StackArg stack, const GroupsArg& groups, MatrixArg out, bool adds) {
        expand(unpack(cpu), unpack(left), unpack(stack), unpack(groups), unpack(out), adds);
      },
      without_gil);
  module.def(
      "weight_gradient",
      [](CpuArg cpu, MatrixArg left, MatrixArg right, const GroupsArg& groups, StackArg out, float scale, bool adds) {
        weight_gradient(unpack(cpu), unpack(left), unpack(right), unpack(groups), unpack(out), scale, adds);
      },
      without_gil);
  module.def(
      "decode",
      [](CpuArg cpu, MatrixArg stack, PackingArg packing, MatrixArg out) {
        decode(unpack(cpu), unpack(stack), unpack(packing), unpack(out));
      },
      without_gil);
  module.def(
      "activate",
      [](CpuArg cpu, ActivationArg arg, MatrixArg pre, Address gates, MatrixArg hidden, int64_t ffn) {
        with_activation(arg, [&](auto activation) {
          activation.forward(unpack(cpu), unpack(pre), at<float>(gates), unpack(hidden), ffn);
        });
      },
      without_gil);
  module.def(
      "activate_backward",
      [](CpuArg cpu, ActivationArg arg, MatrixArg grad, MatrixArg pre, Address gates, MatrixArg grad_pre,
         MatrixArg hidden, Address grad_gates, int64_t ffn) {
        with_activation(arg, [&](auto activation) {
          activation.backward(unpack(cpu), unpack(grad), unpack(pre), at<float>(gates), unpack(grad_pre),
                              unpack(hidden), at<float>(grad_gates), ffn);
        });
      },
      without_gil);
}
