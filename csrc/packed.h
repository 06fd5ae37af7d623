// Decodes packed stacks. kernels/packing.py defines their layout and their values.
#pragma once

#include "matrix.h"
#include "parallel.h"

namespace moe_comm {

// These follow the order of FORMATS in kernels/packing.py, and of _SCALE_TYPES in kernels/cpp_gemms.py.
enum PackedFormat { kFp8, kMxfp4, kInt4, kNvfp4 };
enum ScaleType { kScaleFloat32, kScaleBFloat16, kScaleFloat16, kScaleE8M0, kScaleE4M3 };

constexpr uint32_t kNaN = 0x7FC00000;

inline float from_e4m3(uint32_t byte) { return (byte & 0x7F) == 0x7F ? from_bits(kNaN) : from_float8(byte); }

inline float from_e8m0(uint32_t byte) { return from_bits(byte == 0 ? 1 << 22 : byte == 255 ? kNaN : byte << 23); }

inline float from_float16(uint32_t half) {
  const int32_t code = half & 0x7FFF;
  const uint32_t exponent_shift = code >= 0x7C00 ? 224 : 112;  // Infinity and NaN keep the largest exponent.
  const float magnitude = code < 0x400 ? code * 0x1p-24f : from_bits((code << 13) + (exponent_shift << 23));
  return from_bits(to_bits(magnitude) | ((half & 0x8000) << 16));
}

// Builds the value as a bf16 first, since a vector holds twice as many of those.
inline float from_e2m1(uint8_t nibble) {
  const uint16_t code = nibble & 7, sign = (nibble & 8) << 12;
  const uint16_t magnitude = code < 2 ? code * 0x3F00 : (code << 6) + 0x3F00;
  return from_bits(static_cast<uint32_t>(magnitude | sign) << 16);
}

inline float from_int4(uint8_t nibble) { return static_cast<int8_t>(nibble - 8); }

template <float (*value_of)(uint8_t)>
inline void unpack_nibbles(const uint8_t* __restrict codes, int64_t columns, float* __restrict out) {
  for (int64_t i = 0; i < columns / 2; ++i) {
    out[2 * i] = value_of(codes[i] & 15);
    out[2 * i + 1] = value_of(codes[i] >> 4);
  }
  if (columns % 2) out[columns - 1] = value_of(codes[columns / 2] & 15);
}

template <class Stored, class Convert>
inline void convert_each(const uint8_t* __restrict bytes, int64_t count, float* __restrict out, Convert convert) {
  for (int64_t i = 0; i < count; ++i) {
    Stored stored;
    std::memcpy(&stored, bytes + i * sizeof stored, sizeof stored);
    out[i] = convert(stored);
  }
}

// A `Block` that is known at compile time lets a short block take a few vector instructions, with no loop.
template <class Block>
inline void scale_blocks(float* __restrict values, int64_t columns, const float* __restrict scales, Block block) {
  int64_t start = 0;
  for (; start + block <= columns; start += block, ++scales) {
#pragma omp simd
    for (int64_t i = 0; i < block; ++i) values[start + i] *= *scales;
  }
  for (; start < columns; ++start) values[start] *= *scales;
}

// The fields of a Python `Packing`, with its sections' offsets in bytes.
struct Packing {
  int format, scale_type;
  int64_t rows, columns, block_rows, block_columns, parts, scales_start, global_scales_start;
  bool divides;

  int64_t row_bytes() const { return format == kFp8 ? columns : (columns + 1) / 2; }

  int64_t blocks_along() const { return (columns + block_columns - 1) / block_columns; }

  // Writes the values of one row of the matrix at `packed`. `scratch` has room for `blocks_along()` floats.
  void decode_row(const uint8_t* packed, int64_t row, float* out, float* scratch) const {
    const uint8_t* codes = packed + row * row_bytes();
    if (format == kFp8)
      convert_each<uint8_t>(codes, columns, out, from_e4m3);
    else if (format == kInt4)
      unpack_nibbles<from_int4>(codes, columns, out);
    else
      unpack_nibbles<from_e2m1>(codes, columns, out);

    read_scales(packed, row, scratch);
    if (block_columns == 16)
      scale_blocks(out, columns, scratch, std::integral_constant<int64_t, 16>{});
    else if (block_columns == 32)
      scale_blocks(out, columns, scratch, std::integral_constant<int64_t, 32>{});
    else
      scale_blocks(out, columns, scratch, block_columns);
  }

 private:
  void read_scales(const uint8_t* packed, int64_t row, float* out) const {
    const int64_t part_rows = rows / parts, part = row / part_rows;
    const int64_t blocks_down = (part_rows + block_rows - 1) / block_rows, count = blocks_along();
    const int64_t first = (part * blocks_down + row % part_rows / block_rows) * count;
    const uint8_t* scales = packed + scales_start;
    if (scale_type == kScaleFloat32)
      convert_each<uint32_t>(scales + 4 * first, count, out, from_bits);
    else if (scale_type == kScaleBFloat16)
      convert_each<uint16_t>(scales + 2 * first, count, out, [](uint32_t half) { return from_bits(half << 16); });
    else if (scale_type == kScaleFloat16)
      convert_each<uint16_t>(scales + 2 * first, count, out, from_float16);
    else if (scale_type == kScaleE8M0)
      convert_each<uint8_t>(scales + first, count, out, from_e8m0);
    else
      convert_each<uint8_t>(scales + first, count, out, from_e4m3);

    if (format != kNvfp4) return;
    float global;
    std::memcpy(&global, packed + global_scales_start + 4 * part, sizeof global);
    for (int64_t i = 0; i < count; ++i) out[i] = divides ? out[i] / global : out[i] * global;
  }
};

// `stack` has a row of bytes for each expert, and `out` has `packing.rows` rows for each.
inline void decode(Cpu cpu, Matrix stack, Packing packing, Matrix out) {
  if (out.rows != stack.rows * packing.rows) throw std::out_of_range("the output does not fit the stack");
  for_each_row(cpu, out.rows, packing.columns + packing.blocks_along(), [=](int64_t row, float* scratch) {
    float* values = out.draft(row, scratch);
    packing.decode_row(stack.row<uint8_t>(row / packing.rows), row % packing.rows, values, scratch + packing.columns);
    out.write(row, packing.columns, values);
  });
}

}  // namespace moe_comm
