// Each group's cast against the reference's cast of that group alone, on every backend.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <limits>

#include "core/recipe.h"
#include "support/inputs.h"

namespace torchfp8::test {
namespace {

using Offsets = std::vector<int32_t>;
using reference::Fp8Matrix;
using reference::groups;

constexpr int32_t kLargest = std::numeric_limits<int32_t>::max();
constexpr int32_t kSmallest = std::numeric_limits<int32_t>::min();

// Rows `begin` to `end` of x, then zeros up to `rows`.
Values rows_of(const Values& x, int64_t begin, int64_t end, int64_t rows) {
  Values part{rows, x.columns};
  std::copy(x.elements.begin() + (begin * x.columns), x.elements.begin() + (end * x.columns),
            part.elements.begin());
  return part;
}

template <class T>
std::vector<T> slice(const std::vector<T>& all, int64_t first, int64_t count) {
  REQUIRE(first + count <= std::ssize(all));
  return {all.begin() + first, all.begin() + first + count};
}

struct Table {
  Table(const Backend& backend, const Offsets& offsets, int64_t rows)
      : count(static_cast<int32_t>(offsets.size())),
        words(backend, group_table_size<int64_t>(rows, count)) {
    const Buffer<int32_t> ends(backend, offsets);
    backend.kernels->group_table({.offsets = ends.data(),
                                  .rows = static_cast<int32_t>(rows),
                                  .table = {words.data(), count}});
    on_host = words.read();
  }

  GroupTable<const int32_t> view() const { return {words.data(), count}; }
  int32_t fault() const { return GroupTable<const int32_t>{on_host.data(), count}.fault(); }

  int32_t count;
  Buffer<int32_t> words;
  Offsets on_host;
};

// Both orientations of all groups, made in the operator's steps. The buffers have its exact sizes.
struct Casts {
  Casts(const Backend& backend, GroupedQuantizeJob job, const Scaling& scaling) {
    const int64_t count = job.table.groups;
    const auto [height, width] = std::pair(job.x.rows, job.x.columns);
    const bool is_stack = job.is_stack();
    const int64_t row_amaxes = is_stack ? count * height : grouped_lines(height);
    const Buffer<float> of_rows(backend, Floats(row_amaxes));
    const Buffer<float> of_columns(backend, Floats(count * width));
    job.rows = {.scaling = {.tile = {1, 0}}, .tile_amax = of_rows.data()};
    job.columns = {.scaling = {.tile = {1, 0}}, .tile_amax = of_columns.data()};
    backend.kernels->grouped_quantize(with_stack_along_memory(job));
    Floats whole;
    for (int64_t i = 0; i < count; ++i) {
      whole.push_back(reference::amax(slice(of_columns.read(), i * width, width)));
    }
    const Buffer<float> of_groups(backend, whole);

    const int64_t bytes = scaling.is_mx() ? 1 : 4;
    const int64_t matrices = count * padded(height) * padded(width);
    const Buffer<uint8_t> rows(backend, is_stack ? matrices : row_amaxes * padded(width));
    const Buffer<uint8_t> columns(
        backend, is_stack ? matrices : padded(width) * grouped_depth(height, count));
    const Buffer<uint8_t> rows_scale(
        backend, bytes * (is_stack ? count * scale_count(scaling, height, width)
                                   : rowwise_scale_count(scaling, height, count, width)));
    const Buffer<uint8_t> columns_scale(
        backend, bytes * (is_stack ? count * scale_count(scaling, width, height)
                                   : colwise_scale_count(scaling, height, count, width)));
    const auto amax = [&](const Buffer<float>& of_lines) -> const float* {
      if (!scaling.tile.spans_axis()) {
        return nullptr;
      }
      return scaling.tile.is_tensor() ? of_groups.data() : of_lines.data();
    };
    job.rows = {
        .scaling = scaling, .amax = amax(of_rows), .data = rows.data(), .scale = rows_scale.data()};
    job.columns = {.scaling = scaling,
                   .amax = amax(of_columns),
                   .data = columns.data(),
                   .scale = columns_scale.data()};
    const Buffer<float> multipliers(backend, row_amaxes);
    if (!is_stack && scaling.tile.is_row()) {
      backend.kernels->scale(of_rows.data(), row_amaxes, scaling,
                             static_cast<float*>(job.rows.scale), multipliers.data());
      job.rows = {.scaling = scaling, .multiplier = multipliers.data(), .data = rows.data()};
    }
    backend.kernels->grouped_quantize(with_stack_along_memory(job));
    rowwise = {.data = rows.read(), .scale = rows_scale.read()};
    colwise = {.data = columns.read(), .scale = columns_scale.read()};
  }

  Fp8Matrix rowwise;
  Fp8Matrix colwise;
};

// The bytes of scales that a band of 128 tokens takes, or all of a group where that is fixed.
int64_t scale_bytes(const Scaling& scaling, int64_t lines, int64_t depth) {
  return std::ssize(reference::quantize(Values{lines, depth}, scaling).scale);
}

// `ends` are the good offsets that `offsets` must come to.
void check_tokens(const Values& x, Dtype dtype, Storage storage, const Offsets& offsets,
                  const Offsets& ends, const Scaling& scaling) {
  const int64_t pitch = groups(x.columns, 16) * 16;
  const int64_t all_depth = (groups(x.rows, 32) + std::ssize(ends)) * 32;
  const bool spans_axis = scaling.tile.columns == 0;
  for (const Backend& backend : backends()) {
    CAPTURE(backend.name, to_text(scaling), offsets, x.rows, x.columns, dtype, storage);
    const Stored input(backend, x, dtype, storage);
    const Table table(backend, offsets, x.rows);
    const Casts casts(backend, {.x = input.matrix, .table = table.view()}, scaling);
    int64_t begin = 0;
    int64_t depth = 0;
    int64_t row_scale = 0;
    int64_t column_scale = 0;
    for (const int32_t end : ends) {
      CAPTURE(begin, end);
      const int64_t size = end - begin;
      const Values own = rows_of(x, begin, end, std::max<int64_t>(groups(size, 32), 1) * 32);
      const Fp8Matrix rows = reference::quantize(own, scaling);
      const Fp8Matrix columns = reference::quantize(own.transposed(), scaling);
      CHECK(difference(slice(casts.rowwise.data, begin * pitch, size * pitch),
                       slice(rows.data, 0, size * pitch)) == "");
      const int64_t written = scaling.tile.is_row() ? 4 * size : std::ssize(rows.scale);
      if (size > 0) {
        CHECK(difference(slice(casts.rowwise.scale, row_scale, written),
                         slice(rows.scale, 0, written)) == "");
      }
      Bytes lines;
      for (int64_t line = 0; line < pitch; ++line) {
        const Bytes codes = slice(casts.colwise.data, (line * all_depth) + depth, own.rows);
        lines.insert(lines.end(), codes.begin(), codes.end());
      }
      CHECK(difference(lines, columns.data) == "");
      CHECK(difference(slice(casts.colwise.scale, column_scale, std::ssize(columns.scale)),
                       columns.scale) == "");
      row_scale += spans_axis ? written : groups(size, 128) * scale_bytes(scaling, 128, x.columns);
      column_scale +=
          (spans_axis ? 1 : groups(own.rows, 128)) * scale_bytes(scaling, x.columns, 128);
      depth += own.rows;
      begin = end;
    }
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
    CHECK(slice(words, std::ssize(words) - std::ssize(expected), std::ssize(expected)) == expected);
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
      Fp8Matrix rows;
      Fp8Matrix columns;
      const auto append = [&](Fp8Matrix& all, const Values& values) {
        const Fp8Matrix one = reference::quantize(values, scaling);
        all.data.insert(all.data.end(), one.data.begin(), one.data.end());
        all.scale.insert(all.scale.end(), one.scale.begin(), one.scale.end());
      };
      for (int64_t i = 0; i < kCount; ++i) {
        const Values own = rows_of(x, i * kRows, (i + 1) * kRows, kRows);
        append(rows, own);
        append(columns, own.transposed());
      }
      for (const Backend& backend : backends()) {
        CAPTURE(backend.name, to_text(scaling), dtype, storage);
        const Stored input(backend, x, dtype, storage);
        Matrix first = input.matrix;
        first.rows = kRows;
        const Casts casts(
            backend,
            {.x = first, .table = {nullptr, kCount}, .stack_stride = kRows * first.row_stride},
            scaling);
        CHECK(difference(casts.rowwise.data, rows.data) == "");
        CHECK(difference(casts.rowwise.scale, rows.scale) == "");
        CHECK(difference(casts.colwise.data, columns.data) == "");
        CHECK(difference(casts.colwise.scale, columns.scale) == "");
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
