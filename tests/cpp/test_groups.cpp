// Each group's cast against the reference's cast of that group alone, on every backend.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <limits>

#include "core/recipe.h"
#include "support/groups.h"

namespace torchfp8::test {
namespace {

constexpr int32_t kLargest = std::numeric_limits<int32_t>::max();
constexpr int32_t kSmallest = std::numeric_limits<int32_t>::min();

Casts casts_of(const Backend& backend, const GroupedQuantizeJob& job, const Scaling& scaling) {
  return {backend, job, scaling, [&](const GroupedQuantizeJob& pass) {
            backend.kernels->grouped_quantize(with_stack_along_memory(pass));
          }};
}

// `ends` are the good offsets that `offsets` must come to.
void check_tokens(const Values& x, Dtype dtype, Storage storage, const Offsets& offsets,
                  const Offsets& ends, const Scaling& scaling) {
  for (const Backend& backend : backends()) {
    CAPTURE(backend.name, to_text(scaling), offsets, x.rows, x.columns, dtype, storage);
    const Stored input(backend, x, dtype, storage);
    const Table table(backend, offsets, x.rows);
    check_casts_of_tokens(casts_of(backend, {.x = input.matrix, .table = table.view()}, scaling), x,
                          ends, scaling);
  }
}

}  // namespace

TEST_CASE("each group of tokens is cast as if it were alone", "[groups]") {
  size_t turn = 0;
  // Idle groups, one row, more than a band, spare rows; all in one group; no token in any.
  for (const Offsets& ends : {Offsets{0, 1, 198, 198, 326}, Offsets{0, 333, 333}, Offsets{0, 0}}) {
    for (const Tile tile : kTiles) {
      const Dtype dtype = kDtypes[turn % kDtypes.size()];
      const Scaling scaling{kFormats[turn % 2], tile, Rounding::kE8M0};
      check_tokens(random_values(333, turn % 4 == 0 ? 136 : 21, dtype), dtype,
                   kStorages[turn % kStorages.size()], ends, ends, scaling);
      ++turn;
    }
  }
}

TEST_CASE("bad offsets are noted, and moved to the nearest good ones", "[groups][short]") {
  struct Case {
    Offsets offsets;
    Offsets ends;
    int32_t fault;
  };
  const Values x = random_values(140, 24, Dtype::kBFloat16);
  for (const auto& [offsets, ends, fault] :
       {Case{{130, 7, 135}, {130, 130, 135}, 1}, Case{{-1, 3, 141}, {0, 3, 140}, 0},
        Case{{5, kLargest, kSmallest}, {5, 140, 140}, 1}, Case{{5, 5, 140}, {5, 5, 140}, -1}}) {
    for (const Tile tile : {Tile{1, 0}, Tile{1, 32}}) {
      check_tokens(x, Dtype::kBFloat16, Storage::kDense, offsets, ends,
                   {.tile = tile, .rounding = Rounding::kE8M0});
    }
    for (const Backend& backend : backends()) {
      CHECK(Table(backend, offsets, x.rows).fault() == fault);
    }
  }
}

TEST_CASE("the buffers hold the groups that need the most padding", "[groups][short]") {
  // Each group has one row in its last band, and the last group is the input's last row.
  const Offsets ends{129, 258, 259};
  for (const Tile tile : kTiles) {
    check_tokens(random_values(259, 8), Dtype::kFloat32, Storage::kDense, ends, ends,
                 {.tile = tile, .rounding = Rounding::kE8M0});
  }
}

TEST_CASE("a table with more bands than its kernel has threads is whole", "[groups][short]") {
  Offsets ends(300);
  std::ranges::generate(ends, [end = 0, i = 0]() mutable { return end += (i++ % 3) * 100; });
  Offsets expected;
  for (int32_t i = 0; i < std::ssize(ends); ++i) {
    expected.insert(expected.end(), i % 3 == 2 ? 2 : 1, i);
  }
  expected.resize((ends.back() / 128) + ends.size(), kNoGroup);
  for (const Backend& backend : backends()) {
    const Offsets words = Table(backend, ends, ends.back()).on_host;
    CHECK(Offsets(words.end() - std::ssize(expected), words.end()) == expected);
  }
}

TEST_CASE("each matrix of a stack is cast as if it were alone", "[groups][short]") {
  constexpr int64_t kCount = 2;
  constexpr int64_t kRows = 131;
  size_t turn = 0;
  for (const Storage storage : {Storage::kDense, Storage::kColumnMajor}) {
    for (const Tile tile : kTiles) {
      const Dtype dtype = kDtypes[turn++ % kDtypes.size()];
      const Scaling scaling{.tile = tile, .rounding = Rounding::kE8M0};
      const Values x = random_values(kCount * kRows, 40, dtype);
      for (const Backend& backend : backends()) {
        CAPTURE(backend.name, to_text(scaling), dtype, storage);
        const Stored input(backend, x, dtype, storage);
        Matrix first = input.matrix;
        first.rows = kRows;
        const GroupedQuantizeJob job{
            .x = first, .table = {nullptr, kCount}, .stack_stride = kRows * first.row_stride};
        check_casts_of_stack(casts_of(backend, job, scaling), x, kCount, scaling);
      }
    }
  }
}

TEST_CASE("a spoiled word of the table leads no kernel out of bounds", "[groups][short]") {
  const Values x = random_values(20, 8, Dtype::kBFloat16);
  const Scaling scaling{.tile = {1, 32}, .rounding = Rounding::kE8M0};
  for (const Backend& backend : backends()) {
    const Stored input(backend, x, Dtype::kBFloat16);
    const Table table(backend, {3, 20}, x.rows);
    const Casts good = casts_of(backend, {.x = input.matrix, .table = table.view()}, scaling);
    int changes = 0;
    for (size_t i = 0; i < table.on_host.size(); ++i) {
      Offsets words = table.on_host;
      words[i] = std::array{kLargest, kSmallest, 4096}[i % 3];
      const Buffer<int32_t> spoiled(backend, words);
      // The sanitizers see an access outside the buffers, which have their exact sizes.
      const Casts casts =
          casts_of(backend, {.x = input.matrix, .table = {spoiled.data(), 2}}, scaling);
      changes += casts.colwise.data == good.colwise.data ? 0 : 1;
    }
    CHECK(changes > 0);
  }
}

TEST_CASE("each token's rows are summed in fp32", "[groups][short]") {
  constexpr int64_t kTokens = 37;
  constexpr int64_t kChoices = 3;
  std::vector<int64_t> index(kTokens * kChoices);
  std::ranges::generate(index,
                        [i = int64_t{0}]() mutable { return (i++ * 10) % (kTokens * kChoices); });
  for (const Dtype dtype : kDtypes) {
    for (const int64_t width : {72, 21}) {
      const Values x = random_values(kTokens * kChoices, width, dtype);
      Values expected{kTokens, width};
      for (int64_t i = 0; i < std::ssize(x.elements); ++i) {
        expected.at(i / width / kChoices, i % width) += x.at(index[i / width], i % width);
      }
      for (const Backend& backend : backends()) {
        CAPTURE(backend.name, dtype, width);
        const Stored rows(backend, x, dtype);
        const Buffer<int64_t> rows_of_token(backend, index);
        const Buffer<uint8_t> sums(backend, kTokens * width * element_bytes(dtype));
        backend.kernels->sum_rows(
            {rows.matrix.data, sums.data(), dtype, rows_of_token.data(), kTokens, kChoices, width});
        CHECK(difference(sums.read(), reference::pack(expected.elements, dtype)) == "");
      }
    }
  }
}

TEST_CASE("spare rows become zeros, and after a fault all rows become NaN", "[groups][short]") {
  constexpr int64_t kRows = 70;
  constexpr int64_t kWidth = 48;
  using Halves = std::vector<uint16_t>;
  for (const Backend& backend : backends()) {
    const auto filled = [&](const Offsets& offsets) {
      const Table table(backend, offsets, kRows);
      const Buffer<uint16_t> values(backend, Halves(kRows * kWidth, 1));
      backend.kernels->fill_spare_rows(
          {.table = table.view(), .values = values.data(), .rows = kRows, .width = kWidth});
      return values.read();
    };
    for (const int32_t end : {0, 3, 70}) {
      Halves expected(end * kWidth, 1);
      expected.resize(kRows * kWidth, 0);
      CHECK(filled({0, end}) == expected);
    }
    CHECK(filled({9, 71}) == Halves(kRows * kWidth, 0x7fc0));
  }
}

}  // namespace torchfp8::test
