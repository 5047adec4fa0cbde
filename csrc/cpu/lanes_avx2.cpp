#include "cpu/lanes.h"

#ifdef __x86_64__

#include <immintrin.h>

// On each function, not the file: the linker could pick this file's copy of an inline function.
#define TORCHFP8_AVX2 __attribute__((target("avx2,f16c")))

namespace torchfp8::cpu {
namespace {

TORCHFP8_AVX2 inline __m256i splat(uint32_t bits) {
  return _mm256_set1_epi32(static_cast<int>(bits));
}

TORCHFP8_AVX2 inline __m128i load16(const void* address) {
  return _mm_loadu_si128(static_cast<const __m128i*>(address));
}

// Eight elements, from the one at `index`.
template <Dtype kDtype>
TORCHFP8_AVX2 inline __m256 load(const void* elements, int64_t index) {
  if constexpr (kDtype == Dtype::kFloat32) {
    return _mm256_loadu_ps(static_cast<const float*>(elements) + index);
  }
  const __m128i halves = load16(static_cast<const uint16_t*>(elements) + index);
  if constexpr (kDtype == Dtype::kFloat16) {
    return _mm256_cvtph_ps(halves);
  }
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

TORCHFP8_AVX2 inline __m256i magnitudes(__m256 values) {
  return _mm256_and_si256(_mm256_castps_si256(values), splat(0x7fffffff));
}

TORCHFP8_AVX2 inline uint32_t largest_lane(__m256i lanes) {
  __m128i half = _mm_max_epu32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
  half = _mm_max_epu32(half, _mm_shuffle_epi32(half, 0x4e));
  return _mm_cvtsi128_si32(_mm_max_epu32(half, _mm_shuffle_epi32(half, 0xb1)));
}

TORCHFP8_AVX2 void widen(const void* source, Dtype dtype, int64_t count, float* values) {
  const auto* halves = static_cast<const uint16_t*>(source);
  int64_t i = 0;
  if (dtype == Dtype::kBFloat16) {
    for (; i + 8 <= count; i += 8) {
      _mm256_storeu_ps(values + i, load<Dtype::kBFloat16>(source, i));
    }
  } else if (dtype == Dtype::kFloat16) {
    for (; i + 8 <= count; i += 8) {
      _mm256_storeu_ps(values + i, load<Dtype::kFloat16>(source, i));
    }
  }
  if (i < count) {
    portable_lanes().widen(halves + i, dtype, count - i, values + i);
  }
}

TORCHFP8_AVX2 void narrow(const float* values, int64_t count, Dtype dtype, void* target) {
  auto* halves = static_cast<uint16_t*>(target);
  int64_t i = 0;
  if (dtype == Dtype::kBFloat16) {
    for (; i < count; ++i) {  // The compiler vectorises this one well.
      halves[i] = narrow_bfloat16(values[i]);
    }
  } else if (dtype == Dtype::kFloat16) {
    for (; i + 8 <= count; i += 8) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(halves + i),
                       _mm256_cvtps_ph(_mm256_loadu_ps(values + i), _MM_FROUND_TO_NEAREST_INT));
    }
  }
  if (i < count) {
    portable_lanes().narrow(values + i, count - i, dtype, halves + i);
  }
}

// Magnitudes of 16 bits order as integers too, so only the largest is widened.
TORCHFP8_AVX2 uint32_t amax_of_halves(Run run) {
  __m256i largest = _mm256_setzero_si256();
  for (int64_t i = 0; i < run.count; i += 16) {
    const auto* halves = reinterpret_cast<const __m256i*>(run.reach<Dtype::kFloat16>(i));
    largest =
        _mm256_max_epu16(largest, _mm256_and_si256(_mm256_loadu_si256(halves), splat(0x7fff7fff)));
  }
  const auto bits = static_cast<uint16_t>(
      largest_lane(_mm256_max_epu16(largest, _mm256_slli_epi32(largest, 16))) >> 16U);
  return to_bits(run.dtype == Dtype::kBFloat16 ? widen_bfloat16(bits) : widen_float16(bits));
}

TORCHFP8_AVX2 uint32_t amax(Run run) {
  if (run.dtype != Dtype::kFloat32) {
    return amax_of_halves(run);
  }
  __m256i even = _mm256_setzero_si256();
  __m256i odd = even;
  for (int64_t i = 0; i < run.count; i += 16) {
    const auto* values = reinterpret_cast<const float*>(run.reach<Dtype::kFloat32>(i));
    even = _mm256_max_epu32(even, magnitudes(_mm256_loadu_ps(values)));
    odd = _mm256_max_epu32(odd, magnitudes(_mm256_loadu_ps(values + 8)));
  }
  return largest_lane(_mm256_max_epu32(even, odd));
}

TORCHFP8_AVX2 void raise(const float* values, int64_t count, uint32_t* amax) {
  for (int64_t i = 0; i < count; i += 8) {
    auto* slot = reinterpret_cast<__m256i*>(amax + i);
    _mm256_storeu_si256(
        slot, _mm256_max_epu32(_mm256_loadu_si256(slot), magnitudes(_mm256_loadu_ps(values + i))));
  }
}

// encode() of formats.h for eight finite magnitudes.
template <Format kFormat>
TORCHFP8_AVX2 inline __m256i encode_magnitudes(__m256i bits) {
  constexpr uint32_t kDropped = 23 - mantissa_width(kFormat);
  const __m256i smallest_normal = splat(smallest_normal_bits(kFormat));
  const __m256i clamped = _mm256_min_epu32(bits, splat(to_bits(largest_value(kFormat))));
  const __m256i binade =
      _mm256_max_epu32(_mm256_and_si256(clamped, splat(kInfinityBits)), smallest_normal);
  const __m256i anchor = _mm256_add_epi32(binade, splat(kDropped << 23U));
  const __m256 sum = _mm256_add_ps(_mm256_castsi256_ps(clamped), _mm256_castsi256_ps(anchor));
  return _mm256_add_epi32(_mm256_sub_epi32(_mm256_castps_si256(sum), anchor),
                          _mm256_srli_epi32(_mm256_sub_epi32(binade, smallest_normal), kDropped));
}

// Returns false if a product was not finite, and the codes are then of no use.
template <Dtype kDtype, Format kFormat>
struct EncodeFinite {
  TORCHFP8_AVX2 static bool call(Run run, const float* multipliers, bool each, uint8_t* codes) {
    const __m256 common = _mm256_broadcast_ss(multipliers);
    __m256i largest = _mm256_setzero_si256();
    for (int64_t i = 0; i < run.count; i += 16) {
      const char* values = run.reach<kDtype>(i);
      const __m256 low =
          _mm256_mul_ps(load<kDtype>(values, 0), each ? _mm256_loadu_ps(multipliers + i) : common);
      const __m256 high = _mm256_mul_ps(load<kDtype>(values, 8),
                                        each ? _mm256_loadu_ps(multipliers + i + 8) : common);
      largest = _mm256_max_epu32(largest, _mm256_max_epu32(magnitudes(low), magnitudes(high)));
      const __m256i unsigned_codes =
          _mm256_packs_epi32(encode_magnitudes<kFormat>(magnitudes(low)),
                             encode_magnitudes<kFormat>(magnitudes(high)));
      // A saturating pack keeps each sign.
      const __m256i signs = _mm256_packs_epi32(_mm256_castps_si256(low), _mm256_castps_si256(high));
      const __m256i words = _mm256_or_si256(
          unsigned_codes, _mm256_and_si256(_mm256_srli_epi16(signs, 8), _mm256_set1_epi16(0x80)));
      const __m128i bytes =
          _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(codes + i), _mm_shuffle_epi32(bytes, 0xd8));
    }
    return _mm256_movemask_epi8(_mm256_cmpgt_epi32(largest, splat(kInfinityBits - 1))) == 0;
  }
};

// Through fp16, as decode() of formats.h goes.
TORCHFP8_AVX2 void decode_all(const uint8_t* codes, int64_t count, float scale, Format format,
                              float* values) {
  const bool is_e4m3 = format == Format::kE4M3;
  const __m256 bias = _mm256_set1_ps(is_e4m3 ? 256.0F : 1.0F);
  const __m256 factor = _mm256_set1_ps(scale);
  const __m256i nan = _mm256_set1_epi16(0x3f80);
  for (int64_t i = 0; i < count; i += 16) {
    __m256i halves = _mm256_slli_epi16(_mm256_cvtepu8_epi16(load16(codes + i)), 8);
    if (is_e4m3) {
      halves = _mm256_andnot_si256(_mm256_set1_epi16(0x4000), _mm256_srai_epi16(halves, 1));
      halves = _mm256_or_si256(halves, _mm256_cmpeq_epi16(_mm256_and_si256(halves, nan), nan));
    }
    const __m256 low = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    const __m256 high = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
    _mm256_storeu_ps(values + i, _mm256_mul_ps(_mm256_mul_ps(low, bias), factor));
    _mm256_storeu_ps(values + i + 8, _mm256_mul_ps(_mm256_mul_ps(high, bias), factor));
  }
}

// Interleaving rows i and i + 8 rotates an element's 8-bit position by one; four rounds swap its
// row and column.
TORCHFP8_AVX2 void transpose(const uint8_t* source, int64_t source_pitch, uint8_t* target,
                             int64_t target_pitch) {
  __m128i rows[2][16];
  for (int64_t i = 0; i < 16; ++i) {
    rows[0][i] = load16(source + (i * source_pitch));
  }
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    const __m128i* from = rows[round % 2];
    __m128i* to = rows[1 - (round % 2)];
    for (int64_t i = 0; i < 8; ++i) {
      to[2 * i] = _mm_unpacklo_epi8(from[i], from[i + 8]);
      to[(2 * i) + 1] = _mm_unpackhi_epi8(from[i], from[i + 8]);
    }
  }
  for (int64_t i = 0; i < 16; ++i) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(target + (i * target_pitch)), rows[0][i]);
  }
}

}  // namespace

const Lanes* avx2_lanes() {
  static constexpr Lanes kLanes{
      "avx2", widen, narrow, amax, raise, encode_with<EncodeFinite>, decode_all, transpose};
  // Every processor with AVX2 has F16C.
  return __builtin_cpu_supports("avx2") != 0 ? &kLanes : nullptr;
}

}  // namespace torchfp8::cpu

#else

const torchfp8::cpu::Lanes* torchfp8::cpu::avx2_lanes() { return nullptr; }

#endif
