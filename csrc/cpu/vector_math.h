// Arithmetic for loops that the compiler vectorises.
#pragma once

#include "core/formats.h"

// Compiles a function once for each instruction set.
#ifdef __x86_64__
#define TORCHFP8_VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define TORCHFP8_VECTORIZED
#endif

namespace torchfp8::cpu {

// exp(-|x|) to fp32's precision, and 0 for NaN. std::exp would keep a loop scalar, and so would a
// branch.
[[gnu::always_inline]] inline float decay_of(float x) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it rounds to an integer, kept in the low bits.
  constexpr float kLargestPower = 88.7F;
  // The result is 2^whole * exp(rest). The power of two is 0 where it would be subnormal.
  const float power = -from_bits(smaller(magnitude(x), to_bits(kLargestPower)));
  const float rounded = (power * 1.44269504F) + kRounder;
  const float whole = rounded - kRounder;
  const float rest = (power - (whole * 0.693359375F)) + (whole * 2.12194440e-4F);
  const float tail =
      (1.0F / 24) + (rest * ((1.0F / 120) + (rest * ((1.0F / 720) + (rest * (1.0F / 5040))))));
  const float series = 1 + (rest * (1 + (rest * (0.5F + (rest * ((1.0F / 6) + (rest * tail)))))));
  const uint32_t exponent = larger(to_bits(rounded) + 127, to_bits(kRounder)) - to_bits(kRounder);
  return series * from_bits(exponent << 23U);
}

// The `Math` of core/activation_job.h.
struct VectorMath {
  [[gnu::always_inline]] static float decay(float x) { return decay_of(x); }
  [[gnu::always_inline]] static float reciprocal(float x) { return 1 / x; }
};

}  // namespace torchfp8::cpu
