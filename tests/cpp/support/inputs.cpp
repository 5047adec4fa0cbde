#include "support/inputs.h"

#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <sstream>

namespace torchfp8::test {
namespace {

template <class T, class Same>
std::string first_difference(const std::vector<T>& actual, const std::vector<T>& expected,
                             const Same& same) {
  std::ostringstream text;
  text.precision(std::numeric_limits<float>::max_digits10);
  if (actual.size() != expected.size()) {
    text << actual.size() << " elements instead of " << expected.size();
    return text.str();
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    if (!same(i)) {
      text << "element " << i << " is " << +actual[i] << " instead of " << +expected[i];
      break;
    }
  }
  return text.str();
}

bool same_float(float a, float b) {
  return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b) ||
         (std::isnan(a) && std::isnan(b));
}

}  // namespace

std::vector<Scaling> all_scalings() {
  std::vector<Scaling> all;
  for (const Tile tile : kTiles) {
    for (const Rounding rounding : kRoundings) {
      for (const Format format : kFormats) {
        all.push_back({.format = format, .tile = tile, .rounding = rounding});
      }
    }
  }
  return all;
}

Values random_values(int64_t rows, int64_t columns, Dtype dtype, int seed) {
  std::mt19937 random((((rows * 1009) + columns) * 7) + seed);
  std::normal_distribution<float> normal;
  Values values{.rows = rows, .columns = columns};
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      const auto exponent = static_cast<int>((i % 3) + (i / 32 % 3) + (j % 2) - (j / 32 % 5));
      values.at(i, j) = std::ldexp(normal(random), exponent);
    }
  }
  values.elements = reference::unpack(reference::pack(values.elements, dtype), dtype);
  return values;
}

Stored::Stored(const Backend& backend, const Values& values, Dtype dtype, Storage storage)
    : matrix{.dtype = dtype,
             .rows = values.rows,
             .columns = values.columns,
             .row_stride = values.columns,
             .column_stride = 1} {
  if (storage == Storage::kAlignedGaps) {
    matrix.row_stride = 8 * (reference::groups(values.columns, 8) + 1);
  } else if (storage == Storage::kColumnMajor) {
    matrix.row_stride = 1;
    matrix.column_stride = values.rows;
  } else if (storage == Storage::kScattered) {
    matrix.row_stride = (3 * values.columns) + 1;
    matrix.column_stride = 3;
  }
  const int64_t start = storage == Storage::kMisaligned ? 1 : 0;
  const auto offset = [&](int64_t i, int64_t j) {
    return start + (i * matrix.row_stride) + (j * matrix.column_stride);
  };
  Floats memory(values.elements.empty() ? start : offset(values.rows - 1, values.columns - 1) + 1,
                std::numeric_limits<float>::quiet_NaN());
  for (int64_t i = 0; i < values.rows; ++i) {
    for (int64_t j = 0; j < values.columns; ++j) {
      memory[offset(i, j)] = values.at(i, j);
    }
  }
  buffer = {backend, reference::pack(memory, dtype)};
  matrix.data = buffer.data() + (start * element_bytes(dtype));
}

std::string difference(const Bytes& actual, const Bytes& expected) {
  return first_difference(actual, expected, [&](size_t i) { return actual[i] == expected[i]; });
}

std::string difference(const Floats& actual, const Floats& expected) {
  return first_difference(actual, expected,
                          [&](size_t i) { return same_float(actual[i], expected[i]); });
}

std::string difference(const Floats& actual, const Floats& expected, const Floats& bounds) {
  return first_difference(actual, expected, [&](size_t i) {
    return same_float(actual[i], expected[i]) || std::abs(actual[i] - expected[i]) <= bounds[i];
  });
}

float rounding_error(Dtype dtype) {
  if (dtype == Dtype::kFloat32) {
    return 0x1p-24F;
  }
  return dtype == Dtype::kBFloat16 ? 0x1p-8F : 0x1p-11F;
}

}  // namespace torchfp8::test
