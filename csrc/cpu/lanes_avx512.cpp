// The conversions to and from FP8, which AVX-512 does in half the instructions. The other loops
// wait for memory, and stay AVX2's.
#include "cpu/lanes.h"

#ifdef __x86_64__

// g++ 12 takes the intrinsics' deliberately undefined operands for a mistake.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define TORCHFP8_AVX512 __attribute__((target("avx512f")))

namespace torchfp8::cpu {
namespace {

TORCHFP8_AVX512 inline __m512i splat(uint32_t bits) {
  return _mm512_set1_epi32(static_cast<int>(bits));
}

template <Dtype kDtype>
TORCHFP8_AVX512 inline __m512 load(const char* address) {
  if constexpr (kDtype == Dtype::kFloat32) {
    return _mm512_loadu_ps(address);
  }
  const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(address));
  if constexpr (kDtype == Dtype::kFloat16) {
    return _mm512_cvtph_ps(halves);
  }
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}

// As its namesake for AVX2.
template <Dtype kDtype, Format kFormat>
struct EncodeFinite {
  TORCHFP8_AVX512 static bool call(Run run, const float* multipliers, bool each, uint8_t* codes) {
    constexpr uint32_t kDropped = 23 - mantissa_width(kFormat);
    constexpr uint32_t kAnchorRise = kDropped << 23U;
    const __m512 common = _mm512_set1_ps(*multipliers);
    const __m512i smallest_normal = splat(smallest_normal_bits(kFormat));
    __m512i largest = _mm512_setzero_si512();
    for (int64_t i = 0; i < run.count; i += 16) {
      const __m512i product = _mm512_castps_si512(_mm512_mul_ps(
          load<kDtype>(run.reach<kDtype>(i)), each ? _mm512_loadu_ps(multipliers + i) : common));
      const __m512i bits = _mm512_and_si512(product, splat(0x7fffffff));
      largest = _mm512_max_epu32(largest, bits);
      const __m512i clamped = _mm512_min_epu32(bits, splat(to_bits(largest_value(kFormat))));
      const __m512i binade =
          _mm512_max_epu32(_mm512_and_si512(clamped, splat(kInfinityBits)), smallest_normal);
      // The sum's low byte counts the steps, since the anchor's is zero.
      const __m512 anchor = _mm512_castsi512_ps(_mm512_add_epi32(binade, splat(kAnchorRise)));
      const __m512i code =
          _mm512_add_epi32(_mm512_castps_si512(_mm512_add_ps(_mm512_castsi512_ps(clamped), anchor)),
                           _mm512_srli_epi32(_mm512_sub_epi32(binade, smallest_normal), kDropped));
      const __m512i sign = _mm512_and_si512(_mm512_srli_epi32(product, 24), splat(0x80));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(codes + i),
                       _mm512_cvtepi32_epi8(_mm512_or_si512(code, sign)));
    }
    return _mm512_cmpge_epu32_mask(largest, splat(kInfinityBits)) == 0;
  }
};

// Through fp16, as decode() of formats.h goes.
TORCHFP8_AVX512 void decode_all(const uint8_t* codes, int64_t count, float scale, Format format,
                                float* values) {
  const bool is_e4m3 = format == Format::kE4M3;
  const __m512 bias = _mm512_set1_ps(is_e4m3 ? 256.0F : 1.0F);
  const __m512 factor = _mm512_set1_ps(scale);
  const __m256i nan = _mm256_set1_epi16(0x3f80);
  for (int64_t i = 0; i < count; i += 16) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(codes + i));
    __m256i halves = _mm256_slli_epi16(_mm256_cvtepu8_epi16(bytes), 8);
    if (is_e4m3) {
      halves = _mm256_andnot_si256(_mm256_set1_epi16(0x4000), _mm256_srai_epi16(halves, 1));
      halves = _mm256_or_si256(halves, _mm256_cmpeq_epi16(_mm256_and_si256(halves, nan), nan));
    }
    _mm512_storeu_ps(values + i,
                     _mm512_mul_ps(_mm512_mul_ps(_mm512_cvtph_ps(halves), bias), factor));
  }
}

}  // namespace

const Lanes* avx512_lanes() {
  if (avx2_lanes() == nullptr || __builtin_cpu_supports("avx512f") == 0) {
    return nullptr;
  }
  static const Lanes lanes = [] {
    Lanes wider = *avx2_lanes();
    wider.name = "avx512";
    wider.encode = encode_with<EncodeFinite>;
    wider.decode = decode_all;
    return wider;
  }();
  return &lanes;
}

}  // namespace torchfp8::cpu

#else

const torchfp8::cpu::Lanes* torchfp8::cpu::avx512_lanes() { return nullptr; }

#endif
