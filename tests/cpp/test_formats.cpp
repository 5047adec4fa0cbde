// Conversions and scale arithmetic, exhaustively where that is possible.
#include <bit>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <random>

#include "core/recipe.h"
#include "support/inputs.h"

namespace torchfp8::test {
namespace {

Bytes all_16_bit_patterns() {
  Bytes bytes;
  for (int pattern = 0; pattern < 65536; ++pattern) {
    bytes.push_back(pattern % 256);
    bytes.push_back(pattern / 256);
  }
  return bytes;
}

// Two fp32 steps to either side too, with both signs.
void add_neighbourhood(Floats& values, float centre) {
  for (int step = -2; step <= 2; ++step) {
    const auto value = std::bit_cast<float>(std::bit_cast<uint32_t>(centre) + step);
    values.insert(values.end(), {value, -value});
  }
}

// Every FP8 value and every tie between two, the overflow threshold, and fp32's own extremes.
Floats rounding_boundaries(Format format) {
  Floats values;
  for (int code = 0; std::isfinite(reference::decode(code, format)); ++code) {
    const float value = reference::decode(code, format);
    const float next = reference::decode(code + 1, format);
    const float step =
        std::isfinite(next) ? next - value : value - reference::decode(code - 1, format);
    add_neighbourhood(values, value);
    add_neighbourhood(values, value + (step / 2));
  }
  for (const float extreme : {0x1p-126F, 1e9F, HUGE_VALF}) {
    add_neighbourhood(values, extreme);
  }
  values.resize(256 * reference::groups(std::ssize(values), 256));
  return values;
}

// `bytes` is a matrix of 256 columns. Both orientations have conversion code of their own.
void check_casts(const Bytes& bytes, Dtype dtype, Format format, float multiplier) {
  Values x{.rows = std::ssize(bytes) / element_bytes(dtype) / 256,
           .columns = 256,
           .elements = reference::unpack(bytes, dtype)};
  const int64_t rows = x.rows;
  x.rows = 16 * reference::groups(rows, 16);
  x.elements.resize(x.rows * x.columns);
  const auto expected = [&](const Values& values) {
    Bytes codes;
    for (const float value : values.elements) {
      codes.push_back(reference::encode(std::isinf(value) ? NAN : value * multiplier, format));
    }
    return codes;
  };
  const Bytes expected_rows = expected(x);
  const Bytes expected_columns = expected(x.transposed());

  for (const Backend& backend : backends()) {
    CAPTURE(backend.name, dtype, format, multiplier);
    const Buffer<uint8_t> input(backend, bytes);
    const Buffer<float> factor(backend, Floats{multiplier});
    const Buffer<uint8_t> by_row(backend, x.rows * x.columns);
    const Buffer<uint8_t> by_column(backend, x.rows * x.columns);
    const Scaling scaling{.format = format};
    backend.kernels->quantize(
        {.x = {input.data(), dtype, rows, x.columns, x.columns, 1},
         .rows = {.scaling = scaling, .multiplier = factor.data(), .data = by_row.data()},
         .columns = {.scaling = scaling, .multiplier = factor.data(), .data = by_column.data()}});
    CHECK(difference(by_row.read(), expected_rows) == "");
    CHECK(difference(by_column.read(), expected_columns) == "");
  }
}

// Every 16-bit magnitude, fp32 around each point where an exponent changes, and random fp32.
Floats amaxes_to_try() {
  Floats amaxes;
  for (const Dtype dtype : {Dtype::kBFloat16, Dtype::kFloat16}) {
    const Floats all = reference::unpack(all_16_bit_patterns(), dtype);
    amaxes.insert(amaxes.end(), all.begin(), all.begin() + 32768);
  }
  for (int exponent = -149; exponent < 128; ++exponent) {
    add_neighbourhood(amaxes, std::ldexp(1.0F, exponent));
    add_neighbourhood(amaxes, std::ldexp(1.75F, exponent));
  }
  add_neighbourhood(amaxes, 1e-12F);
  std::mt19937 random(1);
  for (int i = 0; i < 20001; ++i) {
    amaxes.push_back(std::bit_cast<float>(static_cast<uint32_t>(random())));
  }
  return amaxes;
}

}  // namespace

TEST_CASE("the reference gives the codes that CUDA documents", "[formats]") {
  struct Row {
    float value;
    int e4m3;
    int e5m2;
  };
  for (const Row row : {Row{1, 0x38, 0x3c}, Row{-0.0F, 0x80, 0x80}, Row{0x1p-9F, 0x01, 0x18},
                        Row{0x1p-16F, 0x00, 0x01}, Row{1.0625F, 0x38, 0x3c},
                        Row{1.1875F, 0x3a, 0x3d}, Row{448, 0x7e, 0x5f}, Row{61440, 0x7e, 0x7b},
                        Row{-HUGE_VALF, 0xfe, 0xfb}, Row{-NAN, 0x7f, 0x7f}}) {
    CAPTURE(row.value);
    CHECK(reference::encode(row.value, Format::kE4M3) == row.e4m3);
    CHECK(reference::encode(row.value, Format::kE5M2) == row.e5m2);
  }
}

TEST_CASE("every bf16 and fp16 bit pattern is cast as the reference casts it", "[formats]") {
  for (const Dtype dtype : {Dtype::kBFloat16, Dtype::kFloat16}) {
    for (const Format format : kFormats) {
      for (const float multiplier : {1.0F, 448.0F / 3.3F}) {
        check_casts(all_16_bit_patterns(), dtype, format, multiplier);
      }
    }
  }
}

TEST_CASE("fp32 around each rounding boundary is cast as the reference casts it", "[formats]") {
  for (const Format format : kFormats) {
    const Bytes bytes = reference::pack(rounding_boundaries(format), Dtype::kFloat32);
    // The last one brings subnormal inputs into range, which flushing them to zero would lose.
    for (const float multiplier : {1.0F, 0x1p127F}) {
      check_casts(bytes, Dtype::kFloat32, format, multiplier);
    }
  }
}

TEST_CASE("every code is decoded to its value", "[formats]") {
  for (const Format format : kFormats) {
    Bytes codes;
    Floats expected;
    for (int code = 0; code < 256; ++code) {
      codes.push_back(code);
      expected.push_back(reference::decode(code, format));
    }
    for (const Backend& backend : backends()) {
      CAPTURE(backend.name, format);
      const Buffer<uint8_t> data(backend, codes);
      const Buffer<float> scale(backend, Floats{1});
      const Buffer<float> values(backend, 256);
      backend.kernels->dequantize({data.data(), scale.data(), {.format = format}, {16, 16}},
                                  values.data(), Dtype::kFloat32);
      CHECK(difference(values.read(), expected) == "");
    }
  }
}

TEST_CASE("amaxes give the reference's scales under every rounding", "[formats]") {
  const Floats amaxes = amaxes_to_try();
  for (const Scaling& scaling : all_scalings()) {
    if (!scaling.tile.is_tensor()) {
      continue;
    }
    Floats scales;
    Floats multipliers;
    for (const float amax : amaxes) {
      const Factors factors = reference::factors(std::abs(amax), scaling);
      scales.push_back(factors.scale);
      multipliers.push_back(factors.multiplier);
    }
    for (const Backend& backend : backends()) {
      CAPTURE(backend.name, to_text(scaling));
      const Buffer<float> input(backend, amaxes);
      const Buffer<float> scale(backend, input.size());
      const Buffer<float> multiplier(backend, input.size());
      backend.kernels->scale(input.data(), input.size(), scaling, scale.data(), multiplier.data());
      CHECK(difference(scale.read(), scales) == "");
      CHECK(difference(multiplier.read(), multipliers) == "");
      backend.kernels->scale(nullptr, 0, scaling, nullptr, nullptr);
    }
  }
}

}  // namespace torchfp8::test
