#include <algorithm>

#include "core/layout.h"
#include "cpu/lanes.h"

namespace torchfp8::cpu {
namespace {

void widen(const void* source, Dtype dtype, int64_t count, float* values) {
  const auto* halves = static_cast<const uint16_t*>(source);
  if (dtype == Dtype::kFloat32) {
    std::copy_n(static_cast<const float*>(source), count, values);
  } else if (dtype == Dtype::kBFloat16) {
    std::transform(halves, halves + count, values, [](uint16_t x) { return widen_bfloat16(x); });
  } else {
    std::transform(halves, halves + count, values, [](uint16_t x) { return widen_float16(x); });
  }
}

void narrow(const float* values, int64_t count, Dtype dtype, void* target) {
  auto* halves = static_cast<uint16_t*>(target);
  if (dtype == Dtype::kFloat32) {
    std::copy_n(values, count, static_cast<float*>(target));
  } else if (dtype == Dtype::kBFloat16) {
    std::transform(values, values + count, halves, [](float x) { return narrow_bfloat16(x); });
  } else {
    std::transform(values, values + count, halves, [](float x) { return narrow_float16(x); });
  }
}

// Calls `work(index, value)` on each element.
template <class Work>
void for_each(Run run, const Work& work) {
  for (int64_t first = 0; first < run.count; first += kPadding) {
    float values[kPadding];
    widen(static_cast<const char*>(run.data) + (first * element_bytes(run.dtype)), run.dtype,
          kPadding, values);
    for (int i = 0; i < kPadding; ++i) {
      work(first + i, values[i]);
    }
  }
}

uint32_t amax(Run run) {
  uint32_t result = 0;
  for_each(run, [&](int64_t /*i*/, float value) { result = larger(result, magnitude(value)); });
  return result;
}

void raise(const float* values, int64_t count, uint32_t* amax) {
  for (int64_t i = 0; i < count; ++i) {
    amax[i] = larger(amax[i], magnitude(values[i]));
  }
}

void encode_all(Run run, const float* multipliers, bool each, Format format, uint8_t* codes) {
  for_each(run, [&](int64_t i, float value) {
    codes[i] = encode(scaled(value, multipliers[each ? i : 0]), format);
  });
}

void decode_all(const uint8_t* codes, int64_t count, float scale, Format format, float* values) {
  for (int64_t i = 0; i < count; ++i) {
    values[i] = decode(codes[i], format) * scale;
  }
}

void transpose(const uint8_t* source, int64_t source_pitch, uint8_t* target, int64_t target_pitch) {
  for (int64_t i = 0; i < kPadding; ++i) {
    for (int64_t j = 0; j < kPadding; ++j) {
      target[(i * target_pitch) + j] = source[(j * source_pitch) + i];
    }
  }
}

}  // namespace

const Lanes& portable_lanes() {
  static constexpr Lanes kLanes{"portable", widen,      narrow,     amax,
                                raise,      encode_all, decode_all, transpose};
  return kLanes;
}

}  // namespace torchfp8::cpu
