// Stochastic rounding of a weight, which keeps a change of under half a step on average.
#pragma once

#include "core/quantize_job.h"

namespace torchfp8 {

// `x` is not empty.
struct RoundingJob {
  Matrix x;
  Scaling scaling;
  const void* scale;  // Placed by scale_index().
  // One value. Without it, a draw depends only on an element's column and the codes around it.
  // Rows then get the same codes however they are sharded or stacked, and a small step moves few.
  const int64_t* seed;
  uint8_t* data;  // [padded(rows), padded(columns)]. The padding is left as it is.
  // `scale` and `data` are those of a matrix that has these rows too.
  int64_t rows_above = 0;
  int64_t rows_below = 0;

  TORCHFP8_INLINE void write(int64_t row, int64_t column) const {
    const float value =
        Parameter{x.data, x.dtype}.at((row * x.row_stride) + (column * x.column_stride), 0);
    if (magnitude(value) < kInfinityBits) {  // Any other keeps the NaN that its cast wrote.
      data[((rows_above + row) * padded(x.columns)) + column] = code_at(row, column, value);
    }
  }

 private:
  // The code of one element. It is the same on every device.
  TORCHFP8_INLINE uint8_t code_at(int64_t row, int64_t column, float value) const {
    const Format format = scaling.format;
    const Extent whole{rows_above + x.rows + rows_below, x.columns};
    const float factor = Quantized{data, scale, scaling, whole}.scale_at(rows_above + row, column);
    const float target = value / factor;
    const uint8_t nearest = encode(target, format);
    // What a code's value became in the weight's dtype has not changed.
    if (in_dtype(decode(nearest, format) * factor) == value) {
      return nearest;
    }
    const float size = smaller(from_bits(magnitude(target)), largest_value(format));
    const float near = from_bits(magnitude(decode(nearest, format)));
    if (!(near < size || near > size)) {  // It was clamped, or is NaN.
      return nearest;
    }
    // Codes of one sign are in the order of their magnitudes.
    const auto other = static_cast<uint8_t>(near < size ? nearest + 1 : nearest - 1);
    const float far = from_bits(magnitude(decode(other, format)));
    const float share = (size - near) / (far - near);
    if (seed != nullptr) {
      const uint64_t place = static_cast<uint64_t>(*seed) + mixed((row * x.columns) + column + 1);
      return draw(place, to_bits(value)) < share ? other : nearest;
    }
    const float threshold = draw(column + 1, smaller(nearest, other));  // From the smaller code.
    return (near < size ? threshold : 1 - threshold) < share ? other : nearest;
  }

  TORCHFP8_INLINE float in_dtype(float value) const {
    if (x.dtype == Dtype::kFloat32) {
      return value;
    }
    return x.dtype == Dtype::kBFloat16 ? widen_bfloat16(narrow_bfloat16(value))
                                       : widen_float16(narrow_float16(value));
  }

  // SplitMix64's output function.
  static TORCHFP8_INLINE uint64_t mixed(uint64_t bits) {
    bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
    return bits ^ (bits >> 31U);
  }

  // Uniform in [0, 1).
  static TORCHFP8_INLINE float draw(uint64_t place, uint32_t bits) {
    return static_cast<float>(mixed(mixed(place) + bits) >> 40U) * 0x1p-24F;
  }
};

}  // namespace torchfp8
