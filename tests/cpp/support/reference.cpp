#include "support/reference.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace torchfp8::test {

Values Values::transposed() const {
  Values result{.rows = columns, .columns = rows};
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      result.at(j, i) = at(i, j);
    }
  }
  return result;
}

namespace reference {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// A binary floating-point format, as the list of its finite magnitudes in the order of their codes.
class Grid {
 public:
  Grid(int exponent_bits, int mantissa_bits, bool has_infinity)
      : sign_(1 << (exponent_bits + mantissa_bits)), has_infinity_(has_infinity) {
    const int steps = 1 << mantissa_bits;
    const int bias = (1 << (exponent_bits - 1)) - 1;
    finite_ = sign_ - (has_infinity ? steps : 1);
    // One more than the finite ones: the value that rounds to infinity.
    for (int code = 0; code <= finite_; ++code) {
      const int exponent = code / steps;
      magnitudes_.push_back(std::ldexp((code % steps) + (exponent > 0 ? steps : 0),
                                       std::max(exponent, 1) - bias - mantissa_bits));
    }
  }

  double largest() const { return magnitudes_[finite_ - 1]; }

  float value(int code) const {
    const int index = code % sign_;
    if (index >= finite_ + (has_infinity_ ? 1 : 0)) {
      return kNan;
    }
    const float size = index == finite_ ? HUGE_VALF : static_cast<float>(magnitudes_[index]);
    return code >= sign_ ? -size : size;
  }

  int nearest_code(double value, bool saturate) const {
    if (std::isnan(value)) {
      return sign_ - 1;
    }
    const double size = std::min(std::abs(value), saturate ? largest() : magnitudes_.back());
    auto code = static_cast<int>(std::ranges::lower_bound(magnitudes_, size) - magnitudes_.begin());
    if (code > 0) {
      const double middle = (magnitudes_[code - 1] + magnitudes_[code]) / 2;
      code -= size < middle || (size == middle && code % 2 != 0) ? 1 : 0;
    }
    return code + (std::signbit(value) ? sign_ : 0);
  }

 private:
  int sign_;
  bool has_infinity_;
  int finite_;
  std::vector<double> magnitudes_;
};

const Grid& grid_of(Format format) {
  static const Grid e4m3(4, 3, false);
  static const Grid e5m2(5, 2, true);
  return format == Format::kE4M3 ? e4m3 : e5m2;
}

const Grid& grid_of(Dtype dtype) {
  static const Grid bfloat16(8, 7, true);
  static const Grid float16(5, 10, true);
  return dtype == Dtype::kBFloat16 ? bfloat16 : float16;
}

float raised(float amax, float value) {
  return std::isnan(amax) || std::isnan(value) ? kNan : std::max(amax, std::abs(value));
}

int64_t tile_of(Tile tile, int64_t columns, int64_t row, int64_t column) {
  const int64_t band = tile.rows == 0 ? 0 : row / tile.rows;
  return tile.columns == 0 ? band
                           : (band * groups(columns, tile.columns)) + (column / tile.columns);
}

bool is_exponent_only(Rounding rounding) {
  return rounding == Rounding::kE8M0 || rounding == Rounding::kE8M0Floor;
}

int shared_exponent(float amax, double largest, Rounding rounding) {
  if (rounding == Rounding::kE8M0Floor) {
    return amax == 0 ? -127 : std::max(std::ilogb(amax) - std::ilogb(largest), -127);
  }
  const float ratio = amax * static_cast<float>(1 / largest);
  return static_cast<int>(std::max(std::ceil(std::log2(double{ratio})), -127.0));
}

}  // namespace

int64_t groups(int64_t size, int64_t group) { return (size / group) + (size % group != 0 ? 1 : 0); }

float decode(uint8_t code, Format format) { return grid_of(format).value(code); }

uint8_t encode(float value, Format format) {
  return static_cast<uint8_t>(grid_of(format).nearest_code(value, true));
}

Bytes pack(const Floats& values, Dtype dtype) {
  if (dtype == Dtype::kFloat32) {
    const auto* first = reinterpret_cast<const uint8_t*>(values.data());
    return {first, first + (4 * values.size())};
  }
  Bytes bytes;
  for (const float value : values) {
    const int code = grid_of(dtype).nearest_code(value, false);
    bytes.push_back(code % 256);
    bytes.push_back(code / 256);
  }
  return bytes;
}

Floats unpack(const Bytes& bytes, Dtype dtype) {
  Floats values(bytes.size() / (dtype == Dtype::kFloat32 ? 4 : 2));
  for (size_t i = 0; i < values.size(); ++i) {
    if (dtype == Dtype::kFloat32) {
      std::memcpy(&values[i], &bytes[4 * i], 4);
    } else {
      values[i] = grid_of(dtype).value(bytes[2 * i] + (256 * bytes[(2 * i) + 1]));
    }
  }
  return values;
}

float amax(const Floats& values) {
  float result = 0;
  for (const float value : values) {
    result = raised(result, value);
  }
  return result;
}

Floats tile_amaxes(const Values& x, Tile tile) {
  Floats amaxes(tile_of(tile, x.columns, x.rows - 1, x.columns - 1) + 1);
  for (int64_t i = 0; i < x.rows; ++i) {
    for (int64_t j = 0; j < x.columns; ++j) {
      float& slot = amaxes[tile_of(tile, x.columns, i, j)];
      slot = raised(slot, x.at(i, j));
    }
  }
  return amaxes;
}

Factors factors(float amax, const Scaling& scaling) {
  const double largest = grid_of(scaling.format).largest();
  if (std::isnan(amax) || (std::isinf(amax) && is_exponent_only(scaling.rounding))) {
    return {.multiplier = kNan, .scale = kNan};
  }
  if (is_exponent_only(scaling.rounding)) {
    const int exponent = shared_exponent(amax, largest, scaling.rounding);
    return {.multiplier = std::ldexp(1.0F, -exponent), .scale = std::ldexp(1.0F, exponent)};
  }
  if (std::isinf(amax)) {
    return {.multiplier = 0, .scale = amax};
  }
  auto multiplier = static_cast<float>(largest / std::max(amax, 1e-12F));
  if (scaling.rounding == Rounding::kPow2) {
    multiplier = std::ldexp(1.0F, std::ilogb(multiplier));
  }
  return {.multiplier = multiplier, .scale = static_cast<float>(1.0 / multiplier)};
}

int64_t ScaleLayout::count() const {
  if (swizzled_bytes) {
    return 512 * groups(depth, 128) * groups(rows, 128);
  }
  if (tile.rows == 128) {
    return groups(rows, 128) * 4 * groups(groups(depth, 128), 4);
  }
  return position(rows - 1, depth - 1) + 1;
}

int64_t ScaleLayout::position(int64_t row, int64_t k) const {
  if (tile.columns == 0) {
    return tile.rows == 0 ? 0 : row;
  }
  const int64_t block = k / tile.columns;
  if (swizzled_bytes) {
    return (512 * ((row / 128 * groups(depth, 128)) + (block / 4))) + (16 * (row % 32)) +
           (4 * (row % 128 / 32)) + (block % 4);
  }
  return tile.rows == 128 ? (row / 128 * 4 * groups(groups(depth, 128), 4)) + block
                          : (block * rows) + row;
}

float ScaleLayout::read(const void* scales, int64_t row, int64_t k) const {
  if (!swizzled_bytes) {
    return static_cast<const float*>(scales)[position(row, k)];
  }
  const int biased = static_cast<const uint8_t*>(scales)[position(row, k)];
  return biased == 255 ? kNan : std::ldexp(1.0F, biased - 127);
}

ScaleLayout Fp8Matrix::layout() const {
  return {.tile = scaling.tile,
          .swizzled_bytes = scaling.tile.columns == 32 && is_exponent_only(scaling.rounding),
          .rows = rows,
          .depth = depth};
}

Values Fp8Matrix::dequantized() const {
  const ScaleLayout scales = layout();
  Values values{.rows = rows, .columns = depth};
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t k = 0; k < depth; ++k) {
      values.at(i, k) = reference::decode(data[(i * depth) + k], scaling.format) *
                        scales.read(scale.data(), i, k);
    }
  }
  return values;
}

// As if x had zeros up to the next multiples of 16.
Fp8Matrix quantize(const Values& x, const Scaling& scaling, const Floats& amaxes) {
  Fp8Matrix result{
      .scaling = scaling, .rows = 16 * groups(x.rows, 16), .depth = 16 * groups(x.columns, 16)};
  const ScaleLayout layout = result.layout();
  Floats scales(layout.count());
  for (int64_t i = 0; i < result.rows; ++i) {
    for (int64_t first = 0; first < result.depth; first += 16) {
      const size_t tile = tile_of(scaling.tile, x.columns, i, first);
      const auto [multiplier, scale] = factors(tile < amaxes.size() ? amaxes[tile] : 0, scaling);
      scales[layout.position(i, first)] = scale;
      for (int64_t k = first; k < first + 16; ++k) {
        const float value = i < x.rows && k < x.columns ? x.at(i, k) : 0;
        result.data.push_back(
            reference::encode(std::isinf(value) ? kNan : value * multiplier, scaling.format));
      }
    }
  }
  if (!layout.swizzled_bytes) {
    result.scale = pack(scales, Dtype::kFloat32);
    return result;
  }
  for (const float scale : scales) {
    const int exponent = std::isnan(scale) ? 128 : std::max(std::ilogb(scale), -127);
    result.scale.push_back(exponent + 127);
  }
  return result;
}

Fp8Matrix quantize(const Values& x, const Scaling& scaling) {
  return quantize(x, scaling, tile_amaxes(x, scaling.tile));
}

}  // namespace reference
}  // namespace torchfp8::test
