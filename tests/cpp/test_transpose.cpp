// Transposing FP8 data against quantizing the transposed values, byte for byte.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cmath>

#include "core/recipe.h"
#include "support/inputs.h"

namespace torchfp8::test {
namespace {

void check_transposition(const reference::Fp8Matrix& given, const reference::Fp8Matrix& expected) {
  for (const Backend& backend : backends()) {
    CAPTURE(backend.name, given.rows, given.depth, to_text(given.scaling));
    const Buffer<uint8_t> given_data(backend, given.data);
    const Buffer<uint8_t> given_scale(backend, given.scale);
    const Buffer<uint8_t> data(backend, std::ssize(expected.data));
    const Buffer<uint8_t> scale(backend, std::ssize(expected.scale));
    backend.kernels->transpose(
        {.x = {given_data.data(), given_scale.data(), given.scaling, {given.rows, given.depth}},
         .data = data.data(),
         .scale = scale.data()});
    CHECK(difference(data.read(), expected.data) == "");
    CHECK(difference(scale.read(), expected.scale) == "");
  }
}

// The transposed values, each rounded under the largest scale in its square of 32x32.
reference::Fp8Matrix transposed_mx(const reference::Fp8Matrix& given) {
  reference::Fp8Matrix result{given.scaling, given.depth, given.rows, Bytes(given.data.size()),
                              Bytes(given.scale.size())};
  const Values values = given.dequantized();
  for (int64_t row = 0; row < given.rows; ++row) {
    for (int64_t k = 0; k < given.depth; ++k) {
      uint8_t exponent = 0;
      for (int64_t i = row / 32 * 32; i < std::min((row / 32 * 32) + 32, given.rows); ++i) {
        exponent = std::max(exponent, given.scale[given.layout().position(i, k)]);
      }
      // NOLINTNEXTLINE(readability-suspicious-call-argument): rows and depth trade places.
      result.scale[result.layout().position(k, row)] = exponent;
      result.data[(k * given.rows) + row] =
          reference::encode(std::ldexp(values.at(row, k), 127 - exponent), given.scaling.format);
    }
  }
  return result;
}

}  // namespace

TEST_CASE("a transposition gives the other orientation's bytes", "[transpose][short]") {
  // One patch, a whole block, and each side past the four blocks that square scales are padded to.
  for (const auto [rows, columns] : {Extent{1, 1}, {128, 128}, {19, 530}, {650, 150}}) {
    const Values x = random_values(rows, columns);
    for (const Scaling scaling : {Scaling{Format::kE5M2, {0, 0}, Rounding::kNone},
                                  Scaling{Format::kE4M3, {128, 128}, Rounding::kNone}}) {
      check_transposition(reference::quantize(x, scaling),
                          reference::quantize(x.transposed(), scaling));
    }
  }
}

TEST_CASE("MX data is transposed under each square's largest scale", "[transpose][short]") {
  for (const auto [rows, columns] : {Extent{1, 1}, {128, 128}, {40, 270}, {150, 70}}) {
    Values x = random_values(rows, columns);
    // Rows lie up to 2^36 apart, so that codes of both formats become subnormal, and zero.
    for (int64_t i = 0; i < rows * columns; ++i) {
      x.elements[i] = std::ldexp(x.elements[i], -static_cast<int>(i / columns * 5 % 37));
    }
    for (const Format format : {Format::kE4M3, Format::kE5M2}) {
      const reference::Fp8Matrix given = reference::quantize(x, {format, {1, 32}, Rounding::kE8M0});
      check_transposition(given, transposed_mx(given));
    }
  }
}

}  // namespace torchfp8::test
