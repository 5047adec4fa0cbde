#include <catch2/catch_test_macros.hpp>
#include <cmath>

#include "support/inputs.h"

namespace torchfp8::test {
namespace {

Floats measure(const Backend& backend, const Matrix& x, int count, const Floats& known = {}) {
  const Buffer<float> supplied(backend, known);
  const Buffer<float> candidates(backend, count);
  backend.kernels->amax_candidates(x, supplied.data(), candidates.data(), count);
  return {reference::amax(candidates.read())};
}

}  // namespace

TEST_CASE("a tensor's amax is found wherever it lies", "[amax]") {
  // Two blocks take the unrolled loop twice over this many elements, and then its tail.
  for (const Dtype dtype : kDtypes) {
    const Values ordinary = random_values(163, 441, dtype);
    for (const Storage storage : kStorages) {
      for (const size_t position : {0, 9001, 40000, 66000, (163 * 441) - 1}) {
        Values x = ordinary;
        x.elements[position] = -4096;
        for (const Backend& backend : backends()) {
          CAPTURE(backend.name, dtype, storage, position);
          CHECK(measure(backend, Stored(backend, x, dtype, storage).matrix, 2) == Floats{4096});
        }
      }
    }
  }
}

TEST_CASE("a tensor's amax keeps NaN and infinity, and is 0 when empty", "[amax][short]") {
  for (const Backend& backend : backends()) {
    for (const Dtype dtype : kDtypes) {
      CAPTURE(backend.name, dtype);
      Values x = random_values(5, 27, dtype);
      for (const float special : {-HUGE_VALF, -NAN}) {
        x.at(std::isnan(special) ? 1 : 4, 20) = special;
        CHECK(difference(measure(backend, Stored(backend, x, dtype).matrix, 3),
                         {std::abs(special)}) == "");
      }
      for (const Values& empty : {Values{0, 0}, Values{0, 5}, Values{5, 0}}) {
        CHECK(measure(backend, Stored(backend, empty, dtype).matrix, 3) == Floats{0});
      }
    }
  }
}

TEST_CASE("a known amax stands in once it is positive", "[amax][short]") {
  const Values x = random_values(9, 20);
  for (const Backend& backend : backends()) {
    CAPTURE(backend.name);
    const Stored input(backend, x, Dtype::kFloat32);
    CHECK(measure(backend, input.matrix, kAmaxCandidates, {0.25F}) == Floats{0.25F});
    CHECK(measure(backend, input.matrix, kAmaxCandidates, {0}) ==
          Floats{reference::amax(x.elements)});
  }
}

TEST_CASE("each tile's amax is measured in both orientations", "[amax][short]") {
  size_t turn = 0;
  for (const Dtype dtype : kDtypes) {
    Values x = random_values(259, 261, dtype);
    x.at(3, 258) = NAN;
    x.at(200, 7) = -HUGE_VALF;
    for (const Tile tile : {kTiles[1], kTiles[2], kTiles[3], kTiles[4]}) {
      const Storage storage = kStorages[turn++ % kStorages.size()];
      const Floats of_rows = reference::tile_amaxes(x, tile);
      const Floats of_columns = reference::tile_amaxes(x.transposed(), tile);
      for (const Backend& backend : backends()) {
        CAPTURE(backend.name, dtype, storage, tile.rows, tile.columns);
        const Stored input(backend, x, dtype, storage);
        const Buffer<float> rows(backend, std::ssize(of_rows));
        const Buffer<float> columns(backend, std::ssize(of_columns));
        backend.kernels->quantize(oriented_for_memory(
            {.x = input.matrix,
             .rows = {.scaling = {.tile = tile}, .tile_amax = rows.data()},
             .columns = {.scaling = {.tile = tile}, .tile_amax = columns.data()}}));
        CHECK(difference(rows.read(), of_rows) == "");
        CHECK(difference(columns.read(), of_columns) == "");
      }
    }
  }
}

TEST_CASE("row and column amaxes may share one buffer", "[amax]") {
  const Values x = random_values(130, 21);
  constexpr Scaling kByLine{.tile = {1, 0}};
  Floats expected = reference::tile_amaxes(x, kByLine.tile);
  const Floats of_columns = reference::tile_amaxes(x.transposed(), kByLine.tile);
  expected.insert(expected.end(), of_columns.begin(), of_columns.end());
  for (const Backend& backend : backends()) {
    for (const Storage storage : {Storage::kDense, Storage::kColumnMajor}) {
      CAPTURE(backend.name, storage);
      const Stored input(backend, x, Dtype::kFloat32, storage);
      const Buffer<float> lines(backend, x.rows + x.columns);
      backend.kernels->quantize(oriented_for_memory(
          {.x = input.matrix,
           .rows = {.scaling = kByLine, .tile_amax = lines.data()},
           .columns = {.scaling = kByLine, .tile_amax = lines.data() + x.rows}}));
      CHECK(difference(lines.read(), expected) == "");
    }
  }
}

}  // namespace torchfp8::test
