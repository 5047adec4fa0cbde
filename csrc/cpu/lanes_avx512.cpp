// The conversions, which AVX-512 does in half the instructions or fewer. The other loops wait
// for memory, and stay AVX2's.
#include "cpu/lanes.h"

#ifdef __x86_64__

#include <array>

#include "cpu/avx512.h"

namespace torchfp8::cpu {
namespace {

TORCHFP8_AVX512 inline __m512i splat(uint32_t bits) {
  return _mm512_set1_epi32(static_cast<int>(bits));
}

// Word i is kFirst + i * kStep.
template <int kFirst, int kStep>
TORCHFP8_AVX512 inline __m512i counting_words() {
  static constexpr auto kWords = [] {
    std::array<uint16_t, 32> words{};
    for (int i = 0; i < 32; ++i) {
      words[i] = static_cast<uint16_t>(kFirst + (i * kStep));
    }
    return words;
  }();
  return _mm512_loadu_si512(kWords.data());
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
  constexpr __mmask32 kHighHalves = 0xaaaaaaaa;
  return _mm512_castsi512_ps(_mm512_maskz_permutexvar_epi16(
      kHighHalves, _mm512_srli_epi16(counting_words<0, 1>(), 1), _mm512_castsi256_si512(halves)));
}

// round_to_code()'s anchors, by the low five bits of the fp32 exponent. Each also holds its
// binade's first code, so adding it leaves the whole code in the sum's low bits.
template <Format kFormat>
constexpr auto kAnchors = [] {
  constexpr uint32_t kWidth = mantissa_width(kFormat);
  constexpr uint32_t kLowest = smallest_normal_bits(kFormat) >> 23U;
  std::array<uint32_t, 32> anchors{};
  for (uint32_t exponent = kLowest; exponent < kLowest + 32; ++exponent) {
    anchors[exponent % 32] = ((exponent + 23 - kWidth) << 23U) | ((exponent - kLowest) << kWidth);
  }
  return anchors;
}();

// Each lane's low half is the code of its magnitude, if that is no NaN.
template <Format kFormat>
TORCHFP8_AVX512 inline __m512i encode_magnitudes(__m512 values) {
  constexpr int kLesserMagnitude = 0b1010;
  const __m512 clamped =
      _mm512_range_ps(values, _mm512_set1_ps(largest_value(kFormat)), kLesserMagnitude);
  const __m512i exponent = _mm512_max_epu32(_mm512_srli_epi32(_mm512_castps_si512(clamped), 23),
                                            splat(smallest_normal_bits(kFormat) >> 23U));
  const __m512i anchor =
      _mm512_permutex2var_epi32(_mm512_loadu_si512(&kAnchors<kFormat>[0]), exponent,
                                _mm512_loadu_si512(&kAnchors<kFormat>[16]));
  return _mm512_castps_si512(_mm512_add_ps(clamped, _mm512_castsi512_ps(anchor)));
}

// Raises `largest` by the values' high halves, doubled to drop their signs.
template <Format kFormat>
TORCHFP8_AVX512 inline __m256i encode_32(__m512 first, __m512 second, __m512i& largest) {
  const __m512i codes =
      _mm512_permutex2var_epi16(encode_magnitudes<kFormat>(first), counting_words<0, 2>(),
                                encode_magnitudes<kFormat>(second));
  const __m512i tops = _mm512_permutex2var_epi16(_mm512_castps_si512(first), counting_words<1, 2>(),
                                                 _mm512_castps_si512(second));
  largest = _mm512_max_epu16(largest, _mm512_add_epi16(tops, tops));
  const __m512i signs = _mm512_and_si512(_mm512_srli_epi16(tops, 8), _mm512_set1_epi16(0x80));
  return _mm512_cvtepi16_epi8(_mm512_or_si512(codes, signs));
}

// As its namesake for AVX2.
template <Dtype kDtype, Format kFormat>
struct EncodeFinite {
  TORCHFP8_AVX512 static bool call(Run run, const float* multipliers, bool each, uint8_t* codes) {
    const __m512 common = _mm512_set1_ps(*multipliers);
    const auto product = [&](int64_t i) TORCHFP8_AVX512 {
      return _mm512_mul_ps(load<kDtype>(run.reach<kDtype>(i)),
                           each ? _mm512_loadu_ps(multipliers + i) : common);
    };
    __m512i largest = _mm512_setzero_si512();
    int64_t i = 0;
    for (; i + 32 <= run.count; i += 32) {
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(codes + i),
                          encode_32<kFormat>(product(i), product(i + 16), largest));
    }
    if (i < run.count) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(codes + i),
                       _mm256_castsi256_si128(encode_32<kFormat>(product(i), product(i), largest)));
    }
    return _mm512_cmpge_epu16_mask(largest, splat(0xff00ff00)) == 0;
  }
};

// narrow_bfloat16() of formats.h. The processor's own conversion would flush subnormals.
TORCHFP8_AVX512 void narrow(const float* values, int64_t count, Dtype dtype, void* target) {
  auto* halves = static_cast<uint16_t*>(target);
  int64_t i = 0;
  const auto rounded = [&](int64_t first) TORCHFP8_AVX512 {
    const __m512 floats = _mm512_loadu_ps(values + first);
    const __m512i bits = _mm512_castps_si512(floats);
    const __m512i is_odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), splat(1));
    return _mm512_mask_add_epi32(splat(kNanBits), _mm512_cmp_ps_mask(floats, floats, _CMP_ORD_Q),
                                 bits, _mm512_add_epi32(is_odd, splat(0x7fff)));
  };
  for (; dtype == Dtype::kBFloat16 && i + 32 <= count; i += 32) {
    _mm512_storeu_si512(
        halves + i, _mm512_permutex2var_epi16(rounded(i), counting_words<1, 2>(), rounded(i + 16)));
  }
  if (i < count) {
    avx2_lanes()->narrow(values + i, count - i, dtype, halves + i);
  }
}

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
  if (avx2_lanes() == nullptr || __builtin_cpu_supports("avx512bw") == 0 ||
      __builtin_cpu_supports("avx512dq") == 0 || __builtin_cpu_supports("avx512vl") == 0) {
    return nullptr;
  }
  static const Lanes lanes = [] {
    Lanes wider = *avx2_lanes();
    wider.name = "avx512";
    wider.narrow = narrow;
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
