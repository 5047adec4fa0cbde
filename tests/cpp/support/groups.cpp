#include "support/groups.h"

#include <algorithm>
#include <catch2/catch_test_macros.hpp>

namespace torchfp8::test {
namespace {

using reference::Fp8Matrix;
using reference::groups;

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

// The bytes of scales that a band of 128 tokens takes, or all of a group where that is fixed.
int64_t scale_bytes(const Scaling& scaling, int64_t lines, int64_t depth) {
  return std::ssize(reference::quantize(Values{lines, depth}, scaling).scale);
}

}  // namespace

Casts::Casts(const Backend& backend, GroupedQuantizeJob job, const Scaling& scaling,
             const Kernel& kernel) {
  const int64_t count = job.table.groups;
  const auto [height, width] = std::pair(job.x.rows, job.x.columns);
  const bool is_stack = job.is_stack();
  const int64_t row_amaxes = is_stack ? count * height : grouped_lines(height);
  const Buffer<float> of_rows(backend, Floats(row_amaxes));
  const Buffer<float> of_columns(backend, Floats(count * width));
  job.rows = {.scaling = {.tile = {1, 0}}, .tile_amax = of_rows.data()};
  job.columns = {.scaling = {.tile = {1, 0}}, .tile_amax = of_columns.data()};
  kernel(job);
  Floats whole;
  for (int64_t i = 0; i < count; ++i) {
    whole.push_back(reference::amax(slice(of_columns.read(), i * width, width)));
  }
  const Buffer<float> of_groups(backend, whole);

  const int64_t bytes = scaling.is_mx() ? 1 : 4;
  const int64_t matrices = count * padded(height) * padded(width);
  const Buffer<uint8_t> rows(backend, is_stack ? matrices : row_amaxes * padded(width));
  const Buffer<uint8_t> columns(backend,
                                is_stack ? matrices : padded(width) * grouped_depth(height, count));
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
    backend.kernels->scale(of_rows.data(), row_amaxes, scaling, static_cast<float*>(job.rows.scale),
                           multipliers.data());
    job.rows = {.scaling = scaling, .multiplier = multipliers.data(), .data = rows.data()};
  }
  kernel(job);
  rowwise = {.data = rows.read(), .scale = rows_scale.read()};
  colwise = {.data = columns.read(), .scale = columns_scale.read()};
}

void check_casts_of_tokens(const Casts& casts, const Values& x, const Offsets& ends,
                           const Scaling& scaling) {
  const int64_t pitch = groups(x.columns, 16) * 16;
  const int64_t all_depth = (groups(x.rows, 32) + std::ssize(ends)) * 32;
  const bool spans_axis = scaling.tile.columns == 0;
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
    column_scale += (spans_axis ? 1 : groups(own.rows, 128)) * scale_bytes(scaling, x.columns, 128);
    depth += own.rows;
    begin = end;
  }
}

void check_casts_of_stack(const Casts& casts, const Values& x, int64_t count,
                          const Scaling& scaling) {
  const int64_t height = x.rows / count;
  Fp8Matrix rows;
  Fp8Matrix columns;
  const auto append = [&](Fp8Matrix& all, const Values& values) {
    const Fp8Matrix one = reference::quantize(values, scaling);
    all.data.insert(all.data.end(), one.data.begin(), one.data.end());
    all.scale.insert(all.scale.end(), one.scale.begin(), one.scale.end());
  };
  for (int64_t i = 0; i < count; ++i) {
    const Values own = rows_of(x, i * height, (i + 1) * height, height);
    append(rows, own);
    append(columns, own.transposed());
  }
  CHECK(difference(casts.rowwise.data, rows.data) == "");
  CHECK(difference(casts.rowwise.scale, rows.scale) == "");
  CHECK(difference(casts.colwise.data, columns.data) == "");
  CHECK(difference(casts.colwise.scale, columns.scale) == "");
}

}  // namespace torchfp8::test
