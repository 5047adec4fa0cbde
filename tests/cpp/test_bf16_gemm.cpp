// The CPU's bf16 GEMM, with a scalar product in the place of oneDNN's.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <cstdlib>

#include "core/recipe.h"
#include "cpu/bf16_gemm.h"
#include "support/inputs.h"

namespace torchfp8::test {
namespace {

using reference::Fp8Matrix;

void multiply_strip(const cpu::StripProduct& strip) {
  REQUIRE((strip.rows % 16 == 0 && strip.columns % 16 == 0 && strip.depth % 32 == 0));
  for (int i = 0; i < strip.rows; ++i) {
    for (int j = 0; j < strip.columns; ++j) {
      float& sum = strip.sums[(i * cpu::kStripWidth) + j];
      sum = strip.adds ? sum : 0;
      for (int k = 0; k < strip.depth; ++k) {
        sum += widen_bfloat16(strip.a[(i * cpu::kDecodedPitch) + k]) *
               widen_bfloat16(strip.b[(((k / 2 * cpu::kStripWidth) + j) * 2) + (k % 2)]);
      }
    }
  }
}

cpu::Bf16GemmJob job_of(const Fp8Matrix& a, const Fp8Matrix& b, int64_t m, int64_t n) {
  const auto view = [](const Fp8Matrix& x) {
    return Quantized{x.data.data(), x.scale.data(), x.scaling, {x.rows, x.depth}};
  };
  return {.a = view(a), .b = view(b), .m = m, .n = n, .multiply = multiply_strip};
}

// `start` is what the output holds before.
Floats run(cpu::Bf16GemmJob job, const Floats& start, int threads) {
  Bytes out = reference::pack(start, job.dtype);
  job.out = out.data();
  const cpu::Bf16Gemm gemm(job, threads);
  const std::shared_ptr<void> workspace(std::aligned_alloc(64, gemm.workspace_bytes()), std::free);
  for (int64_t tile = 0; tile < gemm.tiles(); ++tile) {
    std::memset(workspace.get(), 0xff, gemm.workspace_bytes());  // NaN
    gemm.compute_tile(tile, static_cast<std::byte*>(workspace.get()));
  }
  return reference::unpack(out, job.dtype);
}

void check_product(const Scaling& of_a, const Scaling& of_b, int64_t m, int64_t n, int64_t k,
                   Dtype dtype, bool accumulates) {
  CAPTURE(to_text(of_a), to_text(of_b), m, n, k, dtype, accumulates);
  const Fp8Matrix a = reference::quantize(random_values(m, k), of_a);
  const Fp8Matrix b = reference::quantize(random_values(n, k, Dtype::kFloat32, 1), of_b);
  const Values start = random_values(m, n, dtype, 2);
  const Bytes first_row =
      reference::pack({start.elements.begin(), start.elements.begin() + n}, dtype);
  cpu::Bf16GemmJob job = job_of(a, b, m, n);
  job.dtype = dtype;
  job.accumulates = accumulates;
  job.bias = accumulates ? nullptr : first_row.data();

  const Values left = a.dequantized();
  const Values right = b.dequantized();
  Floats expected;
  Floats bounds;
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      double sum = start.at(accumulates ? i : 0, j);
      double magnitudes = std::abs(sum);
      for (int64_t depth = 0; depth < k; ++depth) {
        const double term = double{left.at(i, depth)} * right.at(j, depth);
        sum += term;
        magnitudes += std::abs(term);
      }
      expected.push_back(static_cast<float>(sum));
      bounds.push_back(
          static_cast<float>((std::abs(sum) * rounding_error(dtype)) + (magnitudes * 2e-6)));
    }
  }
  CHECK(difference(run(job, start.elements, 1), expected, bounds) == "");
}

void need_the_instructions() {
  if (!cpu::has_bf16_instructions()) {
    SKIP("this processor has no bf16 instructions");
  }
}

}  // namespace

TEST_CASE("the bf16 GEMM takes every pair of tiles, with any scales", "[bf16_gemm]") {
  need_the_instructions();
  size_t turn = 0;
  for (const Tile of_a : kTiles) {
    for (const Tile of_b : kTiles) {
      for (const Rounding rounding : {Rounding::kNone, Rounding::kE8M0}) {
        ++turn;
        check_product({kFormats[turn / 2 % 2], of_a, rounding},
                      {kFormats[turn / 4 % 2], of_b, kRoundings[turn / 2 % 4]}, 3, 5,
                      520 + static_cast<int64_t>(turn % 32),
                      turn % 3 == 0 ? Dtype::kBFloat16 : Dtype::kFloat32, turn % 5 == 0);
      }
    }
  }
}

TEST_CASE("the bf16 GEMM covers an output of several tiles", "[bf16_gemm]") {
  need_the_instructions();
  for (const char* text : {"e4m3/1x0/none", "e4m3/128x128/none", "e4m3/1x32/e8m0"}) {
    check_product(parse_scaling(text), parse_scaling(text), 301, 3, 130, Dtype::kFloat32, true);
    check_product(parse_scaling(text), parse_scaling(text), 2, 451, 130, Dtype::kBFloat16, false);
  }
}

TEST_CASE("the bf16 GEMM's result does not depend on the threads", "[bf16_gemm]") {
  need_the_instructions();
  constexpr int64_t kSide = 150;
  const Fp8Matrix x =
      reference::quantize(random_values(kSide, 140), parse_scaling("e4m3/1x0/none"));
  const cpu::Bf16GemmJob job = job_of(x, x, kSide, kSide);
  CHECK(cpu::Bf16Gemm(job, 1).tiles() == 1);
  CHECK(cpu::Bf16Gemm(job, 64).threads() == 3);
  const Floats start(kSide * kSide);
  CHECK(difference(run(job, start, 64), run(job, start, 1)) == "");
}

TEST_CASE("the bf16 GEMM decodes every code exactly, at any scale", "[bf16_gemm]") {
  need_the_instructions();
  constexpr int64_t kCodes = 256;
  const Fp8Matrix one = reference::quantize({1, 1, {1}}, parse_scaling("e4m3/0x0/pow2"));
  for (const Format format : kFormats) {
    for (const float scale : {1.0F, -3.0F, 0x1.8p-100F, 0x1p110F, 0.0F, NAN}) {
      CAPTURE(format, scale);
      Fp8Matrix codes = reference::quantize({kCodes, 1}, {.format = format});
      codes.scale = reference::pack({scale}, Dtype::kFloat32);
      Floats expected;
      for (int64_t code = 0; code < kCodes; ++code) {
        codes.data[code * codes.depth] = static_cast<uint8_t>(code);
        expected.push_back(reference::decode(static_cast<uint8_t>(code), format) * scale);
      }
      const auto without_signed_zeros = [](Floats values) {
        std::ranges::replace(values, 0.0F, 0.0F);
        return values;
      };
      for (const auto& job : {job_of(codes, one, kCodes, 1), job_of(one, codes, 1, kCodes)}) {
        CHECK(difference(without_signed_zeros(run(job, Floats(kCodes), 1)),
                         without_signed_zeros(expected)) == "");
      }
    }
  }
}

}  // namespace torchfp8::test
