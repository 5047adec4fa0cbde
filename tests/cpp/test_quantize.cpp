// Every backend against the reference, byte for byte: data, padding and scale layouts.
#include <catch2/catch_test_macros.hpp>
#include <cmath>

#include "core/recipe.h"
#include "support/inputs.h"

namespace torchfp8::test {
namespace {

using reference::Fp8Matrix;

// Below an octet, around the padding, a whole block, and partial blocks past it on either side.
constexpr std::array<Extent, 7> kShapes{
    {{1, 1}, {7, 33}, {17, 15}, {128, 128}, {3, 530}, {197, 40}, {129, 136}}};

// One orientation's buffers, and what they must come to hold.
class Side {
 public:
  Side(const Backend& backend, const Fp8Matrix& expected, const Floats& amax = {})
      : expected_(expected),
        amax_(backend, amax),
        data_(backend, std::ssize(expected.data)),
        scale_(backend, std::ssize(expected.scale)) {}

  Orientation orientation() const {
    return {.scaling = expected_.scaling,
            .amax = amax_.data(),
            .candidates = amax_.size(),
            .data = data_.data(),
            .scale = scale_.data()};
  }

  void check(const char* orientation) const {
    CAPTURE(orientation, to_text(expected_.scaling));
    CHECK(difference(data_.read(), expected_.data) == "");
    if (expected_.layout().swizzled_bytes) {
      CHECK(difference(scale_.read(), expected_.scale) == "");
    } else {
      CHECK(difference(reference::unpack(scale_.read(), Dtype::kFloat32),
                       reference::unpack(expected_.scale, Dtype::kFloat32)) == "");
    }
  }

 private:
  Fp8Matrix expected_;
  Buffer<float> amax_;
  Buffer<uint8_t> data_;
  Buffer<uint8_t> scale_;
};

// Tiles that span an axis are measured in an earlier pass, which test_amax.cpp covers.
Floats amax_to_supply(const Values& x, const Scaling& scaling) {
  return scaling.tile.spans_axis() ? reference::tile_amaxes(x, scaling.tile) : Floats();
}

void check_quantize(const Values& x, Dtype dtype, Storage storage, const Scaling& of_rows,
                    const Scaling& of_columns) {
  const Values transposed = x.transposed();
  const Fp8Matrix expected_rows = reference::quantize(x, of_rows);
  const Fp8Matrix expected_columns = reference::quantize(transposed, of_columns);
  for (const Backend& backend : backends()) {
    CAPTURE(backend.name, x.rows, x.columns, dtype, storage);
    const Stored input(backend, x, dtype, storage);
    const Side rows(backend, expected_rows, amax_to_supply(x, of_rows));
    const Side columns(backend, expected_columns, amax_to_supply(transposed, of_columns));
    backend.kernels->quantize(oriented_for_memory(
        {.x = input.matrix, .rows = rows.orientation(), .columns = columns.orientation()}));
    rows.check("rows");
    columns.check("columns");
  }
}

// Each column's sum within each band of 128 rows.
Floats band_sums(const Values& x) {
  Floats sums(reference::groups(x.rows, 128) * x.columns);
  for (int64_t i = 0; i < x.rows; ++i) {
    for (int64_t j = 0; j < x.columns; ++j) {
      sums[(i / 128 * x.columns) + j] += x.at(i, j);
    }
  }
  return sums;
}

}  // namespace

TEST_CASE("every scaling gives the reference's bytes on ragged shapes", "[quantize]") {
  size_t turn = 0;  // Each scaling meets each dtype on some shapes.
  for (const auto [rows, columns] : kShapes) {
    for (const Scaling& scaling : all_scalings()) {
      const Dtype dtype = kDtypes[turn++ % kDtypes.size()];
      check_quantize(random_values(rows, columns, dtype), dtype, Storage::kDense, scaling, scaling);
    }
  }
}

TEST_CASE("bands give the bytes of their whole matrix", "[quantize][short]") {
  const Values x = random_values(300, 136, Dtype::kBFloat16);
  for (const Tile tile : kTiles) {
    const Scaling scaling{.tile = tile, .rounding = Rounding::kE8M0};
    for (const Backend& backend : backends()) {
      CAPTURE(backend.name);
      const Side rows(backend, reference::quantize(x, scaling), amax_to_supply(x, scaling));
      const Side columns(backend, reference::quantize(x.transposed(), scaling),
                         amax_to_supply(x.transposed(), scaling));
      for (const auto& [first, end] : {std::pair<int64_t, int64_t>{0, 128}, {128, 300}}) {
        const Floats own(x.elements.begin() + (first * x.columns),
                         x.elements.begin() + (end * x.columns));
        const Stored band(backend, {end - first, x.columns, own}, Dtype::kBFloat16);
        backend.kernels->quantize({.x = band.matrix,
                                   .rows = rows.orientation(),
                                   .columns = columns.orientation(),
                                   .rows_above = first,
                                   .rows_below = x.rows - end});
      }
      rows.check("rows");
      columns.check("columns");
    }
  }
}

TEST_CASE("any strides give the same bytes", "[quantize][short]") {
  for (const Storage storage : kStorages) {
    for (const Dtype dtype : kDtypes) {
      for (const Tile tile : kTiles) {
        const Scaling scaling{.tile = tile, .rounding = Rounding::kE8M0};
        check_quantize(random_values(19, 139, dtype), dtype, storage, scaling, scaling);
      }
    }
  }
}

TEST_CASE("rows may start at every offset from a 16-byte boundary", "[quantize][short]") {
  // Each width ends at another distance from the last octet that is read as vectors.
  for (const int64_t width : {23, 24, 25, 31, 273}) {
    for (const Dtype dtype : {Dtype::kBFloat16, Dtype::kFloat16}) {
      const Scaling scaling{.tile = {1, 32}, .rounding = Rounding::kE8M0};
      check_quantize(random_values(16, width, dtype), dtype, Storage::kMisaligned, scaling,
                     scaling);
    }
  }
}

TEST_CASE("the orientations may differ in tile, format and rounding", "[quantize]") {
  const Values x = random_values(131, 70, Dtype::kBFloat16);
  for (const Tile of_rows : kTiles) {
    for (const Tile of_columns : kTiles) {
      check_quantize(x, Dtype::kBFloat16, Storage::kAlignedGaps,
                     {.format = Format::kE5M2, .tile = of_rows},
                     {.tile = of_columns, .rounding = Rounding::kE8M0Floor});
    }
  }
}

TEST_CASE("infinity, NaN, zeros and extremes give the reference's bytes", "[quantize]") {
  size_t turn = 0;
  for (const Scaling& scaling : all_scalings()) {
    for (const float special : {HUGE_VALF, -HUGE_VALF, -NAN, 3e38F, 1e-40F, -0.0F}) {
      CAPTURE(special);
      const Dtype dtype = kDtypes[turn++ / 2 % kDtypes.size()];
      const Dtype exact = std::isfinite(special) && dtype == Dtype::kFloat16 ? kDtypes[0] : dtype;
      Values x = std::abs(special) < 1 ? Values{.rows = 35, .columns = 40} : random_values(35, 40);
      x.at(33, 9) = special;
      x.elements = reference::unpack(reference::pack(x.elements, exact), exact);
      check_quantize(x, exact, Storage::kDense, scaling, scaling);
    }
    ++turn;
  }
}

TEST_CASE("one orientation may be wanted alone, with a supplied amax", "[quantize][short]") {
  const Values x = random_values(130, 150);
  for (const Tile tile : kTiles) {
    const Scaling scaling{.tile = tile};
    Floats amaxes = reference::tile_amaxes(x, tile);
    for (float& amax : amaxes) {
      amax /= 4;  // Too small, as a history's may be, so that large elements saturate.
    }
    const Fp8Matrix expected = reference::quantize(x, scaling, amaxes);
    if (tile.is_tensor()) {
      amaxes.insert(amaxes.begin(), kAmaxCandidates - 2, amaxes[0] / 2);
    }
    for (const Backend& backend : backends()) {
      CAPTURE(backend.name);
      const Stored input(backend, x, Dtype::kFloat32);
      const Side rows(backend, expected, amaxes);
      backend.kernels->quantize({.x = input.matrix, .rows = rows.orientation()});
      rows.check("rows");
      const Side columns(backend, expected, amaxes);
      backend.kernels->quantize({.x = transposed(input.matrix), .columns = columns.orientation()});
      columns.check("columns");
    }
  }
}

TEST_CASE("supplied multipliers reach their own tiles", "[quantize]") {
  const Values x = random_values(130, 150);
  for (const Tile tile : kTiles) {
    const Scaling scaling{.tile = tile};
    Floats multipliers;
    for (const float amax : reference::tile_amaxes(x, tile)) {
      multipliers.push_back(reference::factors(amax, scaling).multiplier);
    }
    const Bytes expected = reference::quantize(x, scaling).data;
    for (const Backend& backend : backends()) {
      CAPTURE(backend.name, to_text(scaling));
      const Stored input(backend, x, Dtype::kFloat32);
      const Buffer<float> supplied(backend, multipliers);
      const Buffer<uint8_t> data(backend, std::ssize(expected));
      backend.kernels->quantize(
          {.x = input.matrix,
           .rows = {.scaling = scaling, .multiplier = supplied.data(), .data = data.data()}});
      CHECK(difference(data.read(), expected) == "");
    }
  }
}

TEST_CASE("the same pass gives block amaxes and column sums", "[quantize][short]") {
  // Three threads get a share of this many elements. Column sums share memory with the transpose.
  const Scaling scaling{.tile = {1, 128}};
  for (const Dtype dtype : kDtypes) {
    const Values x = random_values(261, 389, dtype);
    const Fp8Matrix expected = reference::quantize(x.transposed(), scaling);
    const Floats amaxes = reference::tile_amaxes(x, {128, 128});
    const Floats sums = band_sums(x);
    Floats portable_sums;
    for (const Backend& backend : backends()) {
      CAPTURE(backend.name, dtype);
      const Stored input(backend, x, dtype, Storage::kAlignedGaps);
      const Side columns(backend, expected);
      const Buffer<float> block_amax(backend, std::ssize(amaxes));
      const Buffer<float> column_sums(backend, std::ssize(sums));
      backend.kernels->quantize({.x = input.matrix,
                                 .columns = columns.orientation(),
                                 .block_amax = block_amax.data(),
                                 .column_sums = column_sums.data()});
      columns.check("columns");
      CHECK(difference(block_amax.read(), amaxes) == "");
      CHECK(difference(column_sums.read(), sums, Floats(sums.size(), 1e-3F)) == "");
      if (portable_sums.empty()) {
        portable_sums = column_sums.read();
      } else {
        CHECK(difference(column_sums.read(), portable_sums) == "");
      }
    }
  }
}

TEST_CASE("dequantize multiplies each code by its own tile's scale", "[dequantize][short]") {
  Values x = random_values(131, 1060);
  for (const Tile tile : kTiles) {
    x.at(130, 300) = tile.is_tensor() ? 1 : NAN;
    for (const Scaling scaling : {Scaling{Format::kE4M3, tile, Rounding::kE8M0},
                                  Scaling{Format::kE5M2, tile, Rounding::kNone}}) {
      const Fp8Matrix fp8 = reference::quantize(x, scaling);
      const Floats exact = fp8.dequantized().elements;
      for (const Dtype dtype : kDtypes) {
        const Bytes expected = reference::pack(exact, dtype);
        for (const Backend& backend : backends()) {
          CAPTURE(backend.name, to_text(scaling), dtype);
          const Buffer<uint8_t> data(backend, fp8.data);
          const Buffer<uint8_t> scale(backend, fp8.scale);
          const Buffer<uint8_t> values(backend, std::ssize(expected));
          backend.kernels->dequantize({data.data(), scale.data(), scaling, {x.rows, x.columns}},
                                      values.data(), dtype);
          CHECK(difference(reference::unpack(values.read(), dtype),
                           reference::unpack(expected, dtype)) == "");
        }
      }
    }
  }
}

}  // namespace torchfp8::test
