// The activation times the gates, and its backward pass. kernels/interface.py has their contracts.
#pragma once

#include <cmath>
#include <optional>

#include "matrix.h"
#include "parallel.h"

namespace moe_comm {

enum Function { kSilu, kGelu, kRelu, kGeluTanh };

// Returns exp(x) for x <= 0. It has no branches or library calls, so that loops over it vectorise.
inline float exp_nonpositive(float x) {
  constexpr float kRounder = 12582912.0f;  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  const float shifted = x * 1.44269504f + kRounder;
  const float power = shifted - kRounder;
  const float r = x - power * 0.693359375f + power * 2.12194440e-4f;  // The two constants add up to ln 2.
  const float series =
      1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720))))));
  return x < -87.0f ? 0.0f : series * from_bits((to_bits(shifted) + 127) << 23);
}

inline float logistic(float x) {
  const float decay = exp_nonpositive(-std::fabs(x));
  return (x < 0 ? decay : 1.0f) / (1 + decay);
}

struct Point {
  float value, slope;
};

template <Function function>
inline Point evaluate(float x) {
  if constexpr (function == kSilu) {
    const float sigmoid = logistic(x);
    return {x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))};
  } else if constexpr (function == kGeluTanh) {
    const float near = x < -20 ? -20 : x > 20 ? 20 : x;  // The sigmoid is flat beyond, and the cube could overflow.
    const float sigmoid = logistic(near * (1.5957691216f + 0.0713548163f * near * near));
    return {x * sigmoid, sigmoid * (1 + x * (1 - sigmoid) * (1.5957691216f + 0.2140644488f * near * near))};
  } else if constexpr (function == kGelu) {
    // Formula 7.1.26 of Abramowitz and Stegun gives the normal distribution's tail to within 1e-7.
    const float bell = exp_nonpositive(-0.5f * x * x);
    const float t = 1 / (1 + 0.23164189f * std::fabs(x));
    const float tail =
        0.5f * bell * t *
        (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    const float cdf = x < 0 ? tail : 1 - tail;
    return {x * cdf, cdf + x * bell * 0.39894228f};
  } else {
    return {x < 0 ? 0.0f : x, x <= 0 ? 0.0f : 1.0f};
  }
}

// Sums in sixteen lanes on every instruction set, so that the order of additions is fixed.
inline float sum_in_lanes(const float* values, int64_t count) {
  float lanes[16] = {};
  int64_t i = 0;
  for (; i + 16 <= count; i += 16)
    for (int lane = 0; lane < 16; ++lane) lanes[lane] += values[i + lane];
  for (; i < count; ++i) lanes[i % 16] += values[i];
  for (int half = 8; half > 0; half /= 2)
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  return lanes[0];
}

// The value of an activation of two inputs, and its slope for each input.
struct Product {
  float value, by_first, by_second;
};

template <Function function, bool is_gated>
struct Plain {
  static constexpr bool gated = is_gated, interleaved = false;

  Product operator()(float first, float second) const {
    const auto [value, slope] = evaluate<function>(first);
    return {value * second, second * slope, value};
  }
};

struct Clamp {
  float limit, alpha, offset;
  bool interleaved;
};

template <bool is_interleaved>
struct ClampedSwiglu {
  static constexpr bool gated = true, interleaved = is_interleaved;
  float limit, alpha, offset;

  Product operator()(float first, float second) const {
    // A comparison with NaN is false, so these clamps pass a NaN on.
    const float g = first > limit ? limit : first;
    const float u = (second > limit ? limit : second < -limit ? -limit : second) + offset;
    const float sigmoid = logistic(alpha * g), slope = sigmoid * (1 + alpha * g * (1 - sigmoid));
    return {g * sigmoid * u, first <= limit ? u * slope : 0.0f, std::fabs(second) <= limit ? g * sigmoid : 0.0f};
  }
};

template <class Rule>
struct Activation {
  static constexpr bool gated = Rule::gated;
  static constexpr int64_t step = Rule::interleaved ? 2 : 1;
  Rule rule;

  void forward(Cpu cpu, Matrix pre, const float* gates, Matrix hidden, int64_t ffn) const {
    const int64_t wide = gated ? 2 * ffn : ffn, apart = Rule::interleaved ? 1 : ffn;
    for_each_row(cpu, pre.rows, wide + ffn, [=, rule = rule](int64_t row, float* scratch) {
      const float* in = pre.read(row, wide, scratch);
      float* out = hidden.draft(row, scratch + wide);
      const float gate = gates[row];
#pragma omp simd
      for (int64_t i = 0; i < ffn; ++i) out[i] = rule(in[step * i], gated ? in[step * i + apart] : 1.0f).value * gate;
      hidden.write(row, ffn, out);
    });
  }

  void backward(Cpu cpu, Matrix grad, Matrix pre, const float* gates, Matrix grad_pre, Matrix hidden, float* grad_gates,
                int64_t ffn) const {
    const int64_t wide = gated ? 2 * ffn : ffn, apart = Rule::interleaved ? 1 : ffn;
    for_each_row(cpu, pre.rows, 2 * wide + 3 * ffn, [=, rule = rule](int64_t row, float* scratch) {
      const float* in = pre.read(row, wide, scratch);
      float* grad_in = grad_pre.draft(row, scratch + wide);
      const float* upstream = grad.read(row, ffn, scratch + 2 * wide);
      float* out = hidden.draft(row, scratch + 2 * wide + ffn);
      float* products = scratch + 2 * wide + 2 * ffn;
      const float gate = gates[row];
#pragma omp simd
      for (int64_t i = 0; i < ffn; ++i) {
        const auto [value, by_first, by_second] = rule(in[step * i], gated ? in[step * i + apart] : 1.0f);
        const float weighted = upstream[i] * gate;
        grad_in[step * i] = weighted * by_first;
        if (gated) grad_in[step * i + apart] = weighted * by_second;
        out[i] = value * gate;
        products[i] = value * upstream[i];
      }
      grad_gates[row] = sum_in_lanes(products, ffn);
      grad_pre.write(row, wide, grad_in);
      hidden.write(row, ffn, out);
    });
  }
};

// Calls `use` with the Activation that the run-time arguments name.
template <class Use>
void with_activation(int function, bool gated, std::optional<Clamp> clamp, const Use& use) {
  const auto with = [&](auto rule) { use(Activation<decltype(rule)>{rule}); };
  if (clamp && (function != kSilu || !gated)) throw std::invalid_argument("only SwiGLU can be clamped");
  if (clamp && clamp->interleaved)
    with(ClampedSwiglu<true>{clamp->limit, clamp->alpha, clamp->offset});
  else if (clamp)
    with(ClampedSwiglu<false>{clamp->limit, clamp->alpha, clamp->offset});
  else if (function == kSilu)
    gated ? with(Plain<kSilu, true>{}) : with(Plain<kSilu, false>{});
  else if (function == kGelu)
    gated ? with(Plain<kGelu, true>{}) : with(Plain<kGelu, false>{});
  else if (function == kRelu)
    gated ? with(Plain<kRelu, true>{}) : with(Plain<kRelu, false>{});
  else if (function == kGeluTanh)
    gated ? with(Plain<kGeluTanh, true>{}) : with(Plain<kGeluTanh, false>{});
  else
    throw std::invalid_argument("unknown activation " + std::to_string(function));
}

}  // namespace moe_comm
