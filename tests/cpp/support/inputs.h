// Test data, its placement in a backend's memory, and comparisons that say where they differ.
#pragma once

#include <array>
#include <string>

#include "support/backend.h"
#include "support/reference.h"

namespace torchfp8::test {

inline constexpr std::array kDtypes{Dtype::kFloat32, Dtype::kBFloat16, Dtype::kFloat16};
inline constexpr std::array kFormats{Format::kE4M3, Format::kE5M2};
inline constexpr std::array kRoundings{Rounding::kNone, Rounding::kPow2, Rounding::kE8M0,
                                       Rounding::kE8M0Floor};
inline constexpr std::array<Tile, 5> kTiles{{{0, 0}, {1, 0}, {1, 32}, {1, 128}, {128, 128}}};

// Every format with every tile and rounding.
std::vector<Scaling> all_scalings();

// Seeded by the shape too, and exact in `dtype`. Magnitudes vary from row to row and along each
// row, so that a scale in the wrong place shows.
Values random_values(int64_t rows, int64_t columns, Dtype dtype = Dtype::kFloat32, int seed = 0);

enum class Storage : uint8_t {
  kDense,
  kAlignedGaps,  // Rows start on 16-byte boundaries, with gaps between them.
  kMisaligned,   // Dense, one element past such a boundary.
  kColumnMajor,
  kScattered,  // Odd strides both ways.
};
inline constexpr std::array kStorages{Storage::kDense, Storage::kAlignedGaps, Storage::kMisaligned,
                                      Storage::kColumnMajor, Storage::kScattered};

// A matrix in a backend's memory. Its gaps hold NaN, so that reading one spoils the result.
struct Stored {
  Stored(const Backend& backend, const Values& values, Dtype dtype,
         Storage storage = Storage::kDense);
  Buffer<uint8_t> buffer;
  Matrix matrix;
};

// Each returns "" or the first difference, for CHECK(difference(...) == ""). Floats must have the
// same bits, except that any NaN equals any other.
std::string difference(const Bytes& actual, const Bytes& expected);
std::string difference(const Floats& actual, const Floats& expected);
// Each element may be off by its bound.
std::string difference(const Floats& actual, const Floats& expected, const Floats& bounds);

// The most that rounding to `dtype` changes a normal value, as a share of it.
float rounding_error(Dtype dtype);

}  // namespace torchfp8::test
