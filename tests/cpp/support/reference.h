// The numerics and the scale layouts, written a second time from their definitions: in doubles and
// tables, one element at a time. It takes only plain types from csrc/, and no arithmetic.
#pragma once

#include <cstdint>
#include <vector>

#include "core/scaling.h"

namespace torchfp8::test {

using Bytes = std::vector<uint8_t>;
using Floats = std::vector<float>;

// A dense row-major matrix.
struct Values {
  int64_t rows = 0;
  int64_t columns = 0;
  Floats elements = Floats(rows * columns);

  float& at(int64_t row, int64_t column) { return elements[(row * columns) + column]; }
  float at(int64_t row, int64_t column) const { return elements[(row * columns) + column]; }
  Values transposed() const;
};

namespace reference {

int64_t groups(int64_t size, int64_t group);

float decode(uint8_t code, Format format);
uint8_t encode(float value, Format format);
// Rounds to nearest even.
Bytes pack(const Floats& values, Dtype dtype);
Floats unpack(const Bytes& bytes, Dtype dtype);

// NaN if any value is.
float amax(const Floats& values);
// One for each tile, in row-major order.
Floats tile_amaxes(const Values& x, Tile tile);
Factors factors(float amax, const Scaling& scaling);

// cuBLASLt's documented layouts, for an operand of `rows` by `depth`, padding included.
struct ScaleLayout {
  Tile tile;
  bool swizzled_bytes;
  int64_t rows;
  int64_t depth;

  int64_t count() const;
  int64_t position(int64_t row, int64_t k) const;
  float read(const void* scales, int64_t row, int64_t k) const;
};

// Padded data, and the bytes of its scales.
struct Fp8Matrix {
  Scaling scaling;
  int64_t rows = 0;
  int64_t depth = 0;
  Bytes data;
  Bytes scale;

  ScaleLayout layout() const;
  Values dequantized() const;
};

Fp8Matrix quantize(const Values& x, const Scaling& scaling, const Floats& amaxes);
Fp8Matrix quantize(const Values& x, const Scaling& scaling);

}  // namespace reference
}  // namespace torchfp8::test
