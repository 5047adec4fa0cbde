#include "cpu/bf16_lanes.h"

#ifdef __x86_64__

#include <algorithm>
#include <array>

#include "cpu/avx512.h"

namespace torchfp8::cpu {
namespace {

// Each line is a short stream of its own, which the hardware's prefetching does not follow.
constexpr int kLinesAhead = 8;

constexpr int kMagnitudes = 128;
constexpr int kExponents = 256;

// For each exponent of a scale, every unsigned code's value in bf16. A matrix uses only a few rows.
struct CodeTables {
  alignas(64) uint16_t values[kExponents][kMagnitudes]{};

  explicit CodeTables(Format format) {
    for (uint32_t exponent = 0; exponent < kExponents; ++exponent) {
      for (uint8_t code = 0; code < kMagnitudes; ++code) {
        values[exponent][code] = narrow_bfloat16(decode(code, format) * decode_e8m0(exponent));
      }
    }
  }
};

const CodeTables& tables_of(Format format) {
  static const CodeTables e4m3(Format::kE4M3);
  static const CodeTables e5m2(Format::kE5M2);
  return format == Format::kE4M3 ? e4m3 : e5m2;
}

// `count` codes that share a scale, whose row of CodeTables is `table`.
TORCHFP8_AVX512 inline void decode_tile(const uint8_t* codes, int64_t count, const uint16_t* table,
                                        uint16_t* values) {
  const __m512i quarters[] = {_mm512_load_si512(table), _mm512_load_si512(table + 32),
                              _mm512_load_si512(table + 64), _mm512_load_si512(table + 96)};
  for (int64_t i = 0; i < count; i += kDecodedRun) {
    const auto* source = reinterpret_cast<const __m256i*>(codes + i);
    // Widening with the sign puts that where bf16 has it.
    const __m512i words =
        _mm512_cvtepi8_epi16(count - i < kDecodedRun ? _mm256_maskz_loadu_epi8(0xffff, source)
                                                     : _mm256_loadu_si256(source));
    const __m512i magnitudes =
        _mm512_mask_blend_epi16(_mm512_test_epi16_mask(words, _mm512_set1_epi16(64)),
                                _mm512_permutex2var_epi16(quarters[0], words, quarters[1]),
                                _mm512_permutex2var_epi16(quarters[2], words, quarters[3]));
    _mm512_store_si512(
        values + i,
        _mm512_or_si512(magnitudes, _mm512_and_si512(words, _mm512_set1_epi16(INT16_MIN))));
  }
}

// Turns 16 lines of 16 pairs. Interleaving vectors i and i + 8 rotates a pair's 8-bit position by
// one, so four rounds swap its line and its depth.
TORCHFP8_AVX512 inline void transpose_pairs(const uint16_t* lines, uint16_t* pairs) {
  const __m512i lower = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i upper = _mm512_add_epi32(lower, _mm512_set1_epi32(8));
  __m512i vectors[2][16];
#pragma GCC unroll 16
  for (int64_t i = 0; i < 16; ++i) {
    vectors[0][i] = _mm512_load_si512(lines + (i * kDecodedPitch));
  }
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    const __m512i* from = vectors[round % 2];
    __m512i* to = vectors[1 - (round % 2)];
#pragma GCC unroll 8
    for (int64_t i = 0; i < 8; ++i) {
      to[2 * i] = _mm512_permutex2var_epi32(from[i], lower, from[i + 8]);
      to[(2 * i) + 1] = _mm512_permutex2var_epi32(from[i], upper, from[i + 8]);
    }
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < 16; ++i) {
    _mm512_store_si512(pairs + (i * 2 * kStripWidth), vectors[0][i]);
  }
}

}  // namespace

bool has_bf16_instructions() { return __builtin_cpu_supports("avx512bf16") != 0; }

TORCHFP8_AVX512 void decode_rows(const Quantized& x, const Panel& panel, uint16_t* values) {
  const CodeTables& tables = tables_of(x.scaling.format);
  const bool is_mx = x.scaling.is_mx();
  const int64_t pitch = padded(x.extent.depth);
  const int64_t depth = panel.depth;
  const int64_t tile = x.scaling.tile.spans_axis() ? depth : x.scaling.tile.columns;
  // In every layout, a scale's position is its line's share plus its tile's.
  std::array<int64_t, kStepDepth / kDecodedRun> of_tiles;
  for (int64_t i = 0; i * tile < depth; ++i) {
    of_tiles[i] =
        scale_index(x.scaling, x.extent, 0, tile_along(x.scaling.tile, panel.first_depth) + i);
  }
  const int64_t end = panel.first_line + panel.lines;
  for (int64_t line = panel.first_line; line < end; ++line, values += kDecodedPitch) {
    const uint8_t* codes = x.data + (line * pitch) + panel.first_depth;
    for (int64_t i = 0; i < depth && line + kLinesAhead < x.extent.lines; i += 64) {
      __builtin_prefetch(codes + (kLinesAhead * pitch) + i);
    }
    const int64_t of_line = scale_index(x.scaling, x.extent, line, 0);
    const int64_t* of_tile = of_tiles.data();
    for (int64_t done = 0; done < depth; done += tile) {
      const int64_t index = of_line + *of_tile++;
      const uint32_t exponent =
          is_mx ? static_cast<const uint8_t*>(x.scale)[index]
                : SplitScale(static_cast<const float*>(x.scale)[index]).exponent;
      decode_tile(codes + done, std::min(tile, depth - done), tables.values[exponent],
                  values + done);
    }
  }
}

TORCHFP8_AVX512 void decode_strip(const Quantized& x, const Panel& panel, uint16_t* pairs) {
  alignas(64) uint16_t lines[kPadding * kDecodedPitch];
  for (int64_t first = 0; first < panel.lines; first += kPadding) {
    decode_rows(x, {panel.first_line + first, kPadding, panel.first_depth, panel.depth}, lines);
    for (int64_t done = 0; done < panel.depth; done += kDecodedRun) {
      transpose_pairs(lines + done, pairs + (done * kStripWidth) + (2 * first));
    }
  }
}

TORCHFP8_AVX512 void rescale_row(const float* sums, ptrdiff_t strip_size, float of_row,
                                 const float* of_columns, int count, bool adds, float* values) {
  for (unsigned i = 0; i < static_cast<unsigned>(count); i += 16) {
    const auto exists = static_cast<__mmask16>((1U << std::min(count - i, 16U)) - 1);
    const __m512 factors = _mm512_mul_ps(_mm512_set1_ps(of_row), _mm512_loadu_ps(of_columns + i));
    __m512 result = _mm512_mul_ps(
        _mm512_load_ps(sums + (i / kStripWidth * strip_size) + (i % kStripWidth)), factors);
    if (adds) {
      result = _mm512_add_ps(result, _mm512_maskz_loadu_ps(exists, values + i));
    }
    if (exists == 0xffff) {  // A masked store is slow on AMD's processors.
      _mm512_storeu_ps(values + i, result);
    } else {
      _mm512_mask_storeu_ps(values + i, exists, result);
    }
  }
}

}  // namespace torchfp8::cpu

#else

namespace torchfp8::cpu {

bool has_bf16_instructions() { return false; }
void decode_rows(const Quantized&, const Panel&, uint16_t*) { __builtin_trap(); }
void decode_strip(const Quantized&, const Panel&, uint16_t*) { __builtin_trap(); }
void rescale_row(const float*, ptrdiff_t, float, const float*, int, bool, float*) {
  __builtin_trap();
}

}  // namespace torchfp8::cpu

#endif
