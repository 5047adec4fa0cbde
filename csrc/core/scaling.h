// How an amax becomes a scale: the one copy of this arithmetic, for CPU and CUDA.
#pragma once

#include "core/formats.h"

namespace torchfp8 {

enum class Rounding : uint8_t { kNone, kPow2, kE8M0, kE8M0Floor };

// The elements that share one scale; 0 is the whole axis. Columns run along the GEMM's K.
struct Tile {
  int rows = 0;
  int columns = 0;

  TORCHFP8_INLINE constexpr bool is_tensor() const { return rows == 0; }
  TORCHFP8_INLINE constexpr bool is_row() const { return rows == 1 && columns == 0; }
  TORCHFP8_INLINE constexpr bool is_square() const { return rows > 1; }
  // Such a tile is larger than a kernel's block, so its amax takes a pass of its own.
  TORCHFP8_INLINE constexpr bool spans_axis() const { return columns == 0; }
  bool operator==(const Tile&) const = default;
};

struct Scaling {
  Format format = Format::kE4M3;
  Tile tile;
  Rounding rounding = Rounding::kNone;
  // How a weight's codes are chosen, not what they mean: Note [Weights on FP8's grid].
  bool stochastic = false;

  TORCHFP8_INLINE constexpr bool is_e8m0() const {
    return rounding == Rounding::kE8M0 || rounding == Rounding::kE8M0Floor;
  }
  // MXFP8: scales are stored as exponent bytes. Every other scaling stores fp32.
  TORCHFP8_INLINE constexpr bool is_mx() const { return tile.columns == 32 && is_e8m0(); }
  bool operator==(const Scaling&) const = default;
};

// qdata = x * multiplier, and value = qdata * scale.
struct Factors {
  float multiplier;
  float scale;
};

constexpr float kSmallestAmax = 1e-12F;
constexpr uint32_t kE8M0Nan = 255;

TORCHFP8_INLINE float decode_e8m0(uint32_t exponent) {
  if (exponent == kE8M0Nan) {
    return from_bits(kNanBits);
  }
  return exponent == 0 ? 0x1p-127F : from_bits(exponent << 23U);
}

TORCHFP8_INLINE uint8_t encode_e8m0(float scale) {
  return static_cast<uint8_t>(to_bits(scale) >> 23U);
}

TORCHFP8_INLINE uint32_t e8m0_exponent(uint32_t amax, const Scaling& scaling) {
  if (scaling.rounding == Rounding::kE8M0Floor) {
    const uint32_t headroom = scaling.format == Format::kE4M3 ? 8 : 15;
    return larger(amax >> 23U, headroom) - headroom;
  }
  const float reciprocal = scaling.format == Format::kE4M3 ? 1.0F / 448.0F : 1.0F / 57344.0F;
  const uint32_t ratio = to_bits(from_bits(amax) * reciprocal);
  return ratio <= to_bits(0x1p-127F) ? 0 : (ratio + kMantissaMask) >> 23U;
}

// `amax` is a magnitude(). A non-finite one gives a non-finite scale.
TORCHFP8_INLINE Factors factors_for(uint32_t amax, const Scaling& scaling) {
  if (amax > kInfinityBits || (amax == kInfinityBits && scaling.is_e8m0())) {
    return {.multiplier = from_bits(kNanBits), .scale = from_bits(kNanBits)};
  }
  if (scaling.is_e8m0()) {
    const uint32_t exponent = e8m0_exponent(amax, scaling);
    return {.multiplier = decode_e8m0(254 - exponent), .scale = decode_e8m0(exponent)};
  }
  float multiplier = largest_value(scaling.format) / larger(from_bits(amax), kSmallestAmax);
  if (scaling.rounding == Rounding::kPow2) {
    multiplier = from_bits(to_bits(multiplier) & kInfinityBits);
  }
  return {.multiplier = multiplier,
          .scale = multiplier == 0 ? from_bits(kInfinityBits) : 1.0F / multiplier};
}

}  // namespace torchfp8
