// The inner loops of the CPU kernels, in one version for each instruction set.
#pragma once

#include "core/formats.h"

namespace torchfp8::cpu {

// Counts are multiples of 16, except in widen() and narrow().
struct Lanes {
  const char* name;
  void (*widen)(const void* source, Dtype dtype, int64_t count, float* values);
  void (*narrow)(const float* values, int64_t count, Dtype dtype, void* target);
  uint32_t (*amax)(const float* values, int64_t count);
  // amax[i] = max(amax[i], magnitude(values[i]))
  void (*raise)(const float* values, int64_t count, uint32_t* amax);
  // `multipliers` holds one value, or with `each`, one for each element.
  void (*encode)(const float* values, int64_t count, const float* multipliers, bool each,
                 Format format, uint8_t* codes);
  void (*decode)(const uint8_t* codes, int64_t count, float scale, Format format, float* values);
  // One square of 16x16 bytes.
  void (*transpose)(const uint8_t* source, int64_t source_pitch, uint8_t* target,
                    int64_t target_pitch);
};

const Lanes& portable_lanes();
// Null where the processor lacks AVX2.
const Lanes* avx2_lanes();

inline const Lanes& best_lanes() {
  static const Lanes& best = avx2_lanes() != nullptr ? *avx2_lanes() : portable_lanes();
  return best;
}

}  // namespace torchfp8::cpu
