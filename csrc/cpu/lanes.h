// The inner loops of the CPU kernels, in one version for each instruction set.
#pragma once

#include "core/formats.h"

namespace torchfp8::cpu {

// Contiguous elements of any dtype.
struct Run {
  const void* data;
  Dtype dtype;
  int64_t count;
  // In bytes: how far on lies what will be read later. The hardware's own prefetching follows
  // neither many short streams, nor a long one across pages.
  int64_t ahead = 0;

  // The address of an element. Asking from within the arithmetic hides the wait for memory.
  template <Dtype kDtype>
  const char* reach(int64_t index) const {
    const char* address = static_cast<const char*>(data) + (index * element_bytes(kDtype));
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the end, where no pointer may go.
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + ahead),
                       0, 2);
    return address;
  }
};

// Counts are multiples of 16, except in widen() and narrow().
struct Lanes {
  const char* name;
  void (*widen)(const void* source, Dtype dtype, int64_t count, float* values);
  void (*narrow)(const float* values, int64_t count, Dtype dtype, void* target);
  uint32_t (*amax)(Run run);
  // amax[i] = max(amax[i], magnitude(values[i]))
  void (*raise)(const float* values, int64_t count, uint32_t* amax);
  // `multipliers` holds one value, or with `each`, one for each element.
  void (*encode)(Run run, const float* multipliers, bool each, Format format, uint8_t* codes);
  void (*decode)(const uint8_t* codes, int64_t count, float scale, Format format, float* values);
  // One square of 16x16 bytes.
  void (*transpose)(const uint8_t* source, int64_t source_pitch, uint8_t* target,
                    int64_t target_pitch);
};

const Lanes& portable_lanes();
// Null where the processor lacks the instructions.
const Lanes* avx2_lanes();
const Lanes* avx512_lanes();

inline const Lanes& best_lanes() {
  static const Lanes* const best = avx512_lanes() != nullptr ? avx512_lanes() : avx2_lanes();
  return best != nullptr ? *best : portable_lanes();
}

// Lanes::encode, from a vector loop that returns false if it met a product that was not finite.
template <template <Dtype, Format> class Loop>
void encode_with(Run run, const float* multipliers, bool each, Format format, uint8_t* codes) {
  const auto from = [&]<Dtype kDtype>() {
    return format == Format::kE4M3 ? Loop<kDtype, Format::kE4M3>::call
                                   : Loop<kDtype, Format::kE5M2>::call;
  };
  auto loop = from.template operator()<Dtype::kFloat32>();
  if (run.dtype == Dtype::kBFloat16) {
    loop = from.template operator()<Dtype::kBFloat16>();
  } else if (run.dtype == Dtype::kFloat16) {
    loop = from.template operator()<Dtype::kFloat16>();
  }
  if (!loop(run, multipliers, each, codes)) {
    portable_lanes().encode(run, multipliers, each, format, codes);
  }
}

}  // namespace torchfp8::cpu
