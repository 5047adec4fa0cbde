// The inner loops of the bf16 GEMM, which bf16_gemm.h describes. They take AVX-512.
#pragma once

#include "cpu/bf16_gemm.h"
#include "cpu/panels.h"

namespace torchfp8::cpu {

// The depth that is decoded at once. Zeros fill a panel up to a multiple of it.
constexpr int kDecodedRun = 32;

// An fp32 scale as a power of two, which the decoder applies, times the rest. Zero, subnormals, Inf
// and NaN are all mantissa.
struct SplitScale {
  uint32_t exponent = 127;  // With its bias.
  float mantissa;

  explicit SplitScale(float scale) : mantissa(scale) {
    if (magnitude(scale) > kMantissaMask && magnitude(scale) < kInfinityBits) {
      exponent = magnitude(scale) >> 23U;
      mantissa = from_bits((to_bits(scale) & ~kInfinityBits) | to_bits(1.0F));
    }
  }
};

// These write each code times its scale's power of two, as StripProduct's `a` and as its `b`.
void decode_rows(const Quantized& x, const Panel& panel, uint16_t* values);
void decode_strip(const Quantized& x, const Panel& panel, uint16_t* pairs);

// values = sums * of_row * of_columns, or with `adds`, values += that. The row of `sums` lies in
// strips that start `strip_size` apart.
void rescale_row(const float* sums, ptrdiff_t strip_size, float of_row, const float* of_columns,
                 int count, bool adds, float* values);

}  // namespace torchfp8::cpu
