// The product of two FP8 matrices on the processor's bf16 instructions, summed in fp32.
//
// A scale is a power of two times a mantissa in [1, 2). A code times that power is exact in bf16,
// so the operands are decoded without rounding, and the mantissas multiply the fp32 sums.
//
// A thread owns one tile of the output at a time. For each step along K it decodes the tile's rows
// of A once, then B in strips of 64 columns, so that all it multiplies lies in the L2 cache.
#pragma once

#include <cstddef>

#include "core/layout.h"

namespace torchfp8::cpu {

constexpr int kStripWidth = 64;
constexpr int kStepDepth = 512;
constexpr int kDecodedPitch = kStepDepth + 32;  // A power of two would crowd a few cache sets.

// sums = a b, or with `adds`, sums += a b. The sides are multiples of 16, and the depth of 32.
struct StripProduct {
  int rows;
  int columns;
  int depth;
  bool adds;
  const uint16_t* a;  // [rows, kDecodedPitch]
  const uint16_t* b;  // [depth / 2, kStripWidth, 2], the order of the instructions' pairs.
  float* sums;        // [rows, kStripWidth]
};

// out[m, n] = a b^T + bias, or with `accumulates`, out += a b^T. No side is empty.
struct Bf16GemmJob {
  Quantized a;
  Quantized b;
  int64_t m;
  int64_t n;
  const void* bias;  // Optional, and in out's dtype.
  void* out;         // Contiguous.
  Dtype dtype;
  bool accumulates;
  void (*multiply)(const StripProduct&);
};

// Nothing below may run unless this is true.
bool has_bf16_instructions();

// The result does not depend on the number of threads.
class Bf16Gemm {
 public:
  Bf16Gemm(const Bf16GemmJob& job, int most_threads);

  int threads() const { return threads_; }
  int64_t tiles() const { return tiles_down_ * tiles_across_; }
  // For each thread. It is a multiple of 64 bytes, and must be aligned to that.
  size_t workspace_bytes() const;
  void compute_tile(int64_t index, std::byte* workspace) const;

 private:
  class TileSums;

  Bf16GemmJob job_;
  int threads_;
  int64_t tiles_down_;
  int64_t tiles_across_;
  int tile_rows_;  // Of the largest tile, with padding.
  int tile_strips_;
  // 0 if no line's mantissa changes along K. Else the depth of the runs within which none does.
  int run_;
};

}  // namespace torchfp8::cpu
