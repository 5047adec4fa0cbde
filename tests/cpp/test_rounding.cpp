// Stochastic rounding: which codes it may give, how often, and that all devices give the same.
#include <catch2/catch_test_macros.hpp>
#include <cmath>

#include "core/recipe.h"
#include "support/inputs.h"

namespace torchfp8::test {
namespace {

// With the scales of `given`, which also has the padding.
Bytes rounded(const Backend& backend, const Values& x, Dtype dtype,
              const reference::Fp8Matrix& given, int64_t seed, Storage storage = Storage::kDense) {
  const Stored stored(backend, x, dtype, storage);
  const Buffer<uint8_t> data(backend, given.data);
  const Buffer<uint8_t> scale(backend, given.scale);
  const Buffer<int64_t> seeds(backend, std::vector{seed});
  backend.kernels->round_stochastically(
      {stored.matrix, given.scaling, scale.data(), seeds.data(), data.data()});
  return data.read();
}

}  // namespace

TEST_CASE("stochastic rounding gives a neighbour of the nearest code, alike on every device",
          "[rounding][short]") {
  for (const Tile tile : kTiles) {
    for (const Dtype dtype : kDtypes) {
      const Format format = dtype == Dtype::kFloat16 ? Format::kE5M2 : Format::kE4M3;
      const Scaling scaling{format, tile, tile.columns == 32 ? Rounding::kE8M0 : Rounding::kNone};
      const Values x = random_values(19, 150, dtype);
      const reference::Fp8Matrix nearest = reference::quantize(x, scaling);
      reference::Fp8Matrix first = nearest;
      first.data = rounded(backends().front(), x, dtype, nearest, 7);
      CAPTURE(to_text(scaling), dtype);
      CHECK(first.data != nearest.data);
      const Values moved = first.dequantized();
      const Values near = nearest.dequantized();
      int strays = 0;
      for (int64_t i = 0; i < x.rows * x.columns; ++i) {
        const int64_t row = i / x.columns;
        const int64_t column = i % x.columns;
        const int64_t at = (row * nearest.depth) + column;
        const bool lies_between =
            (near.at(row, column) < x.elements[i]) == (x.elements[i] < moved.at(row, column));
        const int steps = std::abs(first.data[at] - nearest.data[at]);
        strays += steps > 1 || (steps == 1 && !lies_between) ? 1 : 0;
      }
      CHECK(strays == 0);
      for (const Backend& backend : backends()) {
        CAPTURE(backend.name);
        CHECK(difference(rounded(backend, x, dtype, nearest, 7, Storage::kScattered), first.data) ==
              "");
      }
    }
  }
}

TEST_CASE("without a seed, rows get the same codes in bands as together", "[rounding][short]") {
  const Values x = random_values(40, 150, Dtype::kBFloat16);
  for (const Tile tile : kTiles) {
    const Scaling scaling{.tile = tile, .rounding = Rounding::kE8M0};
    const reference::Fp8Matrix nearest = reference::quantize(x, scaling);
    const auto in_bands = [&](const Backend& backend, int64_t height) {
      const Stored stored(backend, x, Dtype::kFloat32, Storage::kDense);
      const Buffer<uint8_t> data(backend, nearest.data);
      const Buffer<uint8_t> scale(backend, nearest.scale);
      for (int64_t above = 0; above < x.rows; above += height) {
        Matrix band = stored.matrix;
        band.data = static_cast<const float*>(band.data) + (above * band.row_stride);
        band.rows = height;
        backend.kernels->round_stochastically(
            {band, scaling, scale.data(), nullptr, data.data(), above, x.rows - above - height});
      }
      return data.read();
    };
    const Bytes together = in_bands(backends().front(), x.rows);
    CHECK(together != nearest.data);
    for (const Backend& backend : backends()) {
      CAPTURE(backend.name, to_text(scaling));
      CHECK(difference(in_bands(backend, 20), together) == "");
    }
  }
}

TEST_CASE("stochastic rounding keeps a value on average", "[rounding][short]") {
  constexpr int64_t kSide = 128;
  // Above and below their nearest codes, at a binade's edge, among the subnormals, and clamped.
  for (const auto [value, mean, step] : {std::array{17.5F, 17.5F, 2.0F},
                                         {-16.25F, -16.25F, 2.0F},
                                         {15.9F, 15.9F, 1.0F},
                                         {-0x1p-12F, -0x1p-12F, 0x1p-9F},
                                         {460.0F, 448.0F, 0.0F}}) {
    const Values x{kSide, kSide, Floats(kSide * kSide, value)};
    reference::Fp8Matrix fp8 = reference::quantize(x, Scaling{}, {448.0F});
    const Bytes other = rounded(backends().back(), x, Dtype::kFloat32, fp8, 1);
    fp8.data = rounded(backends().back(), x, Dtype::kFloat32, fp8, 2);
    double sum = 0;
    for (const float each : fp8.dequantized().elements) {
      sum += each;
    }
    CAPTURE(value);
    CHECK(std::abs((sum / (kSide * kSide)) - mean) <= 2 * step / kSide);  // 4 standard deviations.
    CHECK((other != fp8.data) == (step > 0));
  }
}

TEST_CASE("stochastic rounding leaves a code's own value, as bf16 holds it", "[rounding][short]") {
  const reference::Fp8Matrix fp8 = reference::quantize(random_values(32, 160), Scaling{});
  Values x = fp8.dequantized();
  x.elements = reference::unpack(reference::pack(x.elements, Dtype::kBFloat16), Dtype::kBFloat16);
  for (const Backend& backend : backends()) {
    CAPTURE(backend.name);
    CHECK(difference(rounded(backend, x, Dtype::kBFloat16, fp8, 0), fp8.data) == "");
  }
}

}  // namespace torchfp8::test
