// The table in shared memory through which a block's patches and its lines exchange words.
#pragma once

#include "cuda/primitives.cuh"

namespace torchfp8::cuda {

constexpr int kPatches = kBlock / kOctet;  // Along each side of a block.

// One word for each of a block's 128 lines and each of the 16 patches along that line. A patch's
// thread moves the words of its 8 lines as two vectors, and a line's thread moves single words.
class alignas(16) LineTable {
 public:
  // A patch's first four lines lie in one half of the row, and its last four in the other, 16
  // banks on. So neither kind of access meets a bank twice; the assertions below count that.
  static __host__ __device__ constexpr unsigned position(unsigned along, unsigned line) {
    const unsigned half = line / 4 % 2;
    return (along * kPitch) + (half * kBlock / 2) + ((line / kOctet * 4) ^ (half * 16)) +
           (line % 4);
  }

  __device__ __forceinline__ uint32_t& at(unsigned along, unsigned line) {
    return words_[position(along, line)];
  }

  // Lines 8 * `band` to 8 * `band` + 7.
  __device__ __forceinline__ void put(unsigned along, unsigned band,
                                      const uint32_t (&values)[kOctet]) {
#pragma unroll
    for (int i = 0; i < kOctet; i += 4) {
      *reinterpret_cast<uint4*>(words_ + position(along, (band * kOctet) + i)) =
          uint4{values[i], values[i + 1], values[i + 2], values[i + 3]};
    }
  }

  // The same lines' words, as fp32.
  __device__ __forceinline__ Octet<Dtype::kFloat32> get(unsigned along, unsigned band) const {
    const uint4 low = *reinterpret_cast<const uint4*>(words_ + position(along, band * kOctet));
    const uint4 high =
        *reinterpret_cast<const uint4*>(words_ + position(along, (band * kOctet) + 4));
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

 private:
  static constexpr unsigned kPitch = kBlock + 4;  // The spare words move each row 4 banks on.
  uint32_t words_[kPatches * kPitch];
};

// Shared memory has 32 banks of one word. It serves 32 lanes' words at once, or 8 lanes' vectors.
// The lanes start at (along, line), and each is a step further.
constexpr bool is_conflict_free(unsigned width, unsigned along, unsigned along_step, unsigned line,
                                unsigned line_step) {
  uint32_t banks = 0;
  for (unsigned lane = 0; lane < kWarp / width; ++lane) {
    const unsigned first =
        LineTable::position(along + (lane * along_step), line + (lane * line_step));
    banks |= ((1U << width) - 1) << (first % kWarp);
  }
  return banks == kAllLanes;
}
static_assert(is_conflict_free(1, 0, 0, 0, 1) && is_conflict_free(1, 5, 0, 96, 1), "lines");
static_assert(is_conflict_free(4, 0, 1, 0, 0) && is_conflict_free(4, 8, 1, 28, 0), "patches' rows");
static_assert(is_conflict_free(4, 0, 0, 0, 8) && is_conflict_free(4, 5, 0, 68, 8),
              "patches' columns");

}  // namespace torchfp8::cuda
