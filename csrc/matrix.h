// Rows in memory, and their conversion to and from fp32. The FP8 layout is defined in kernels/fp8.py.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>

namespace moe_comm {

enum Format { kFloat32, kBFloat16, kFloat8 };
constexpr int64_t kScaleBlock = 128;

inline uint32_t to_bits(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline uint16_t to_bfloat16(float value) {
  const uint32_t bits = to_bits(value);
  const uint32_t nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return value != value ? 0x7FC0 : nearest_even;
}

// Rounds a value whose magnitude is at most 448 to the nearest FP8 code.
inline uint8_t to_float8(float value) {
  const uint32_t bits = to_bits(value) & 0x7FFFFFFF;
  const uint32_t normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3);
  // The last bit of 2^14 is worth 2^-9, so this addition rounds to FP8's subnormal steps.
  const uint32_t subnormal = to_bits(from_bits(bits) + 16384.0f);
  return ((bits < (121u << 23) ? subnormal : normal) & 0x7F) | ((to_bits(value) >> 24) & 0x80);
}

inline float from_float8(uint32_t byte) {
  const int32_t code = byte & 0x7F;
  const float magnitude = code < 8 ? code * (1.0f / 512) : from_bits((code << 20) + (120 << 23));
  return from_bits(to_bits(magnitude) | ((byte & 0x80) << 24));
}

// Encodes one block of channels, and returns its scale.
inline float encode_block(const float* __restrict values, int64_t count, uint8_t* __restrict out) {
  uint32_t largest = 0;  // As integers, infinity and NaN compare above every finite magnitude.
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, to_bits(values[i]) & 0x7FFFFFFF);
  const uint32_t exponent = std::max((largest + 0x1FFFFF) >> 23, 9u) - 8;
  const float inverse = from_bits((254 - exponent) << 23);
  for (int64_t i = 0; i < count; ++i) out[i] = to_float8(values[i] * inverse);
  return from_bits(largest >= 0x7F800000 ? 0x7FC00000 : exponent << 23);
}

struct Matrix {
  char* data;
  int64_t rows;
  int64_t stride;  // The stride is in bytes.
  int format;

  template <class T>
  T* row(int64_t index) const {
    return reinterpret_cast<T*>(data + index * stride);
  }

  float* scales(int64_t index, int64_t width) const {
    return reinterpret_cast<float*>(row<char>(index) + (width + 3) / 4 * 4);
  }

  int64_t row_bytes(int64_t width) const {
    if (format == kFloat8) return (width + 3) / 4 * 4 + (width + kScaleBlock - 1) / kScaleBlock * 4;
    return width * (format == kFloat32 ? 4 : 2);
  }

  // Returns a row in fp32. A row in another format is converted into `scratch`.
  const float* read(int64_t index, int64_t width, float* __restrict scratch) const {
    if (format == kFloat32) return row<float>(index);
    if (format == kBFloat16) {
      const uint16_t* in = row<uint16_t>(index);
      for (int64_t i = 0; i < width; ++i) scratch[i] = from_bits(static_cast<uint32_t>(in[i]) << 16);
      return scratch;
    }
    const uint8_t* in = row<uint8_t>(index);
    for (int64_t start = 0; start < width; start += kScaleBlock) {
      const float scale = scales(index, width)[start / kScaleBlock];
      const int64_t end = std::min(start + kScaleBlock, width);
      for (int64_t i = start; i < end; ++i) scratch[i] = from_float8(in[i]) * scale;
    }
    return scratch;
  }

  // Returns where to build a row. An fp32 row is built in place, so that `write` need not copy it.
  float* draft(int64_t index, float* scratch) const { return format == kFloat32 ? row<float>(index) : scratch; }

  void write(int64_t index, int64_t width, const float* values) const {
    if (format == kFloat32) {
      if (values != row<float>(index)) std::memcpy(row<float>(index), values, width * 4);
    } else if (format == kBFloat16) {
      uint16_t* __restrict out = row<uint16_t>(index);
      for (int64_t i = 0; i < width; ++i) out[i] = to_bfloat16(values[i]);
    } else {
      for (int64_t start = 0; start < width; start += kScaleBlock)
        scales(index, width)[start / kScaleBlock] =
            encode_block(values + start, std::min(kScaleBlock, width - start), row<uint8_t>(index) + start);
    }
  }
};

// Throws unless every index names one of `rows` rows, or is -1.
inline void check_indices(const int32_t* indices, int64_t count, int64_t rows) {
  for (int64_t i = 0; i < count; ++i)
    if (indices[i] < -1 || indices[i] >= rows)
      throw std::out_of_range("index " + std::to_string(indices[i]) + " is out of range for " + std::to_string(rows) +
                              " rows");
}

}  // namespace moe_comm
