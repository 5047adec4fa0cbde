// The transposition of FP8 data. A thread block owns 128x128 codes, and each of its 8x8 threads
// turns a 16x16 patch in its own registers: no shared memory, no barrier, 256 bytes in flight.
//
// A warp covers 4 patches down and 8 across, down first. So eight neighbouring lanes, which a
// 16-byte access serves together, read and write whole 32-byte sectors.
//
// Traffic per element: one byte read, and one written.
#include "cuda/kernels.h"
#include "cuda/primitives.cuh"

namespace torchfp8::cuda {
namespace {

constexpr int kPatchesAcross = kBlock / kPadding;
constexpr int kPatchesDownAWarp = kWarp / kPatchesAcross;
constexpr int kTransposeThreads = kPatchesAcross * kPatchesAcross;
constexpr int kWordsInVector = 4;

// Four words as a 4x4 matrix of bytes.
__device__ __forceinline__ void transpose_bytes(uint32_t (&words)[4]) {
  const uint32_t upper_left = __byte_perm(words[0], words[1], 0x5140);
  const uint32_t upper_right = __byte_perm(words[0], words[1], 0x7362);
  const uint32_t lower_left = __byte_perm(words[2], words[3], 0x5140);
  const uint32_t lower_right = __byte_perm(words[2], words[3], 0x7362);
  words[0] = __byte_perm(upper_left, lower_left, 0x5410);
  words[1] = __byte_perm(upper_left, lower_left, 0x7632);
  words[2] = __byte_perm(upper_right, lower_right, 0x5410);
  words[3] = __byte_perm(upper_right, lower_right, 0x7632);
}

__global__ void __launch_bounds__(kTransposeThreads)
    transpose_kernel(const TORCHFP8_GRID_CONSTANT TransposeJob job, unsigned blocks_across) {
  const auto [lines, depth] = job.x.extent;
  const unsigned lane = threadIdx.x % kWarp;
  const unsigned down = (threadIdx.x / kWarp * kPatchesDownAWarp) + (lane % kPatchesDownAWarp);
  const unsigned across = lane / kPatchesDownAWarp;
  const int64_t row = (int64_t{blockIdx.x / blocks_across} * kBlock) + (int64_t{down} * kPadding);
  const int64_t column =
      (int64_t{blockIdx.x % blocks_across} * kBlock) + (int64_t{across} * kPadding);
  if (row >= lines || column >= depth) {
    return;  // Both sides are padded, so a patch lies wholly inside or outside.
  }

  uint32_t squares[kWordsInVector][kWordsInVector][4];  // [down][across], 4x4 codes each
  const uint8_t* source = job.x.data + (row * depth) + column;
#pragma unroll
  for (int i = 0; i < kPadding; ++i) {
    const uint4 codes = load_global(reinterpret_cast<const uint4*>(source + (i * depth)));
    squares[i / 4][0][i % 4] = codes.x;
    squares[i / 4][1][i % 4] = codes.y;
    squares[i / 4][2][i % 4] = codes.z;
    squares[i / 4][3][i % 4] = codes.w;
  }
#pragma unroll
  for (auto& band : squares) {
#pragma unroll
    for (auto& square : band) {
      transpose_bytes(square);
    }
  }
  uint8_t* target = job.data + (column * lines) + row;
#pragma unroll
  for (int j = 0; j < kPadding; ++j) {
    store_global(reinterpret_cast<uint4*>(target + (j * lines)),
                 uint4{squares[0][j / 4][j % 4], squares[1][j / 4][j % 4], squares[2][j / 4][j % 4],
                       squares[3][j / 4][j % 4]});
  }
  if (threadIdx.x == 0) {
    transpose_scale(job, row, column);
  }
}

}  // namespace

void CudaKernels::transpose(const TransposeJob& job) const {
  const int64_t across = ceil_div(job.x.extent.depth, kBlock);
  launch(transpose_kernel, across * ceil_div(job.x.extent.lines, kBlock), kTransposeThreads,
         stream_, job, static_cast<unsigned>(across));
}

}  // namespace torchfp8::cuda
