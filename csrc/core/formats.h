// Number formats and their scalar conversions, shared by CPU and CUDA.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define TORCHFP8_INLINE __host__ __device__ __forceinline__
#else
#define TORCHFP8_INLINE inline
#endif

namespace torchfp8 {

enum class Format : uint8_t { kE4M3, kE5M2 };
enum class Dtype : uint8_t { kFloat32, kBFloat16, kFloat16 };

constexpr uint32_t kInfinityBits = 0x7f800000;
constexpr uint32_t kNanBits = 0x7fc00000;
constexpr uint32_t kMantissaMask = 0x007fffff;
constexpr uint8_t kNanCode = 0x7f;  // In both formats, and what the hardware gives for either sign.

template <class T>
TORCHFP8_INLINE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
TORCHFP8_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

TORCHFP8_INLINE uint32_t to_bits(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

TORCHFP8_INLINE float from_bits(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// |value| as an integer. These order as the floats do, with NaN on top; fmaxf would drop it.
TORCHFP8_INLINE uint32_t magnitude(float value) { return to_bits(value) & 0x7fffffffU; }

TORCHFP8_INLINE constexpr int element_bytes(Dtype dtype) {
  return dtype == Dtype::kFloat32 ? 4 : 2;
}

TORCHFP8_INLINE constexpr float largest_value(Format format) {
  return format == Format::kE4M3 ? 448.0F : 57344.0F;
}

TORCHFP8_INLINE constexpr uint32_t mantissa_width(Format format) {
  return format == Format::kE4M3 ? 3 : 2;
}

// The fp32 bits of the format's smallest normal value.
TORCHFP8_INLINE constexpr uint32_t smallest_normal_bits(Format format) {
  return (format == Format::kE4M3 ? 127U - 6U : 127U - 14U) << 23U;
}

// value * multiplier, except that an infinite value gives NaN: saturation would make it finite.
TORCHFP8_INLINE float scaled(float value, float multiplier) {
  return (value * multiplier) + (value * 0.0F);
}

// The unsigned code of the nearest value in a narrower format, ties to even. `bits` is in range.
TORCHFP8_INLINE uint32_t round_to_code(uint32_t bits, uint32_t mantissa, uint32_t smallest_normal) {
  const uint32_t dropped = 23 - mantissa;
  const uint32_t binade = larger(bits & kInfinityBits, smallest_normal);
  // Adding a number whose ulp is the narrow format's step makes the adder do the rounding.
  const uint32_t anchor = binade + (dropped << 23U);
  const uint32_t steps = to_bits(from_bits(bits) + from_bits(anchor)) - anchor;
  return steps + ((binade - smallest_normal) >> dropped);
}

// Rounds to nearest even and saturates, as the hardware conversion does.
TORCHFP8_INLINE uint8_t encode(float value, Format format) {
  if (magnitude(value) > kInfinityBits) {
    return kNanCode;
  }
  const uint32_t clamped = smaller(magnitude(value), to_bits(largest_value(format)));
  const uint32_t code =
      round_to_code(clamped, mantissa_width(format), smallest_normal_bits(format));
  return static_cast<uint8_t>(code | ((to_bits(value) >> 24U) & 0x80U));
}

TORCHFP8_INLINE float widen_bfloat16(uint16_t bits) {
  return from_bits(static_cast<uint32_t>(bits) << 16U);
}

TORCHFP8_INLINE float widen_float16(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000U) << 16U;
  const uint32_t rest = bits & 0x7fffU;
  if (rest >= 0x7c00U) {
    return from_bits(sign | (rest == 0x7c00U ? kInfinityBits : kNanBits));
  }
  if (rest < 0x0400U) {
    return from_bits(sign | to_bits(static_cast<float>(rest) * 0x1p-24F));
  }
  return from_bits(sign | ((rest << 13U) + (112U << 23U)));
}

// These two round to nearest even.
TORCHFP8_INLINE uint16_t narrow_bfloat16(float value) {
  const uint32_t bits = to_bits(value);
  const uint32_t rounded = bits + 0x7fffU + ((bits >> 16U) & 1U);
  return static_cast<uint16_t>((magnitude(value) > kInfinityBits ? kNanBits : rounded) >> 16U);
}

TORCHFP8_INLINE uint16_t narrow_float16(float value) {
  if (magnitude(value) > kInfinityBits) {
    return 0x7e00;
  }
  // 2^16 lands on the code of infinity.
  const uint32_t code = round_to_code(smaller(magnitude(value), to_bits(0x1p16F)), 10,
                                      smallest_normal_bits(Format::kE5M2));
  return static_cast<uint16_t>(code | ((to_bits(value) >> 16U) & 0x8000U));
}

TORCHFP8_INLINE float decode(uint8_t code, Format format) {
  const uint32_t bits = code;
  if (format == Format::kE5M2) {
    return widen_float16(static_cast<uint16_t>(bits << 8U));
  }
  if ((bits & 0x7fU) == kNanCode) {
    return from_bits(kNanBits);
  }
  // E4M3 is a prefix of fp16 but for the exponent's bias, which is lower by 8.
  const uint32_t half = ((bits & 0x80U) << 8U) | ((bits & 0x7fU) << 7U);
  return widen_float16(static_cast<uint16_t>(half)) * 256.0F;
}

}  // namespace torchfp8
