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

using Patch = uint4[kPadding];

// The first line and depth of this thread's patch.
__device__ __forceinline__ Extent patch_corner(unsigned blocks_across) {
  const unsigned lane = threadIdx.x % kWarp;
  const unsigned down = (threadIdx.x / kWarp * kPatchesDownAWarp) + (lane % kPatchesDownAWarp);
  const unsigned across = lane / kPatchesDownAWarp;
  return {.lines = (int64_t{blockIdx.x / blocks_across} * kBlock) + (int64_t{down} * kPadding),
          .depth = (int64_t{blockIdx.x % blocks_across} * kBlock) + (int64_t{across} * kPadding)};
}

// Both sides are padded, so a patch lies wholly inside or outside.
__device__ __forceinline__ bool is_inside(const TransposeJob& job, Extent corner) {
  return corner.lines < job.x.extent.lines && corner.depth < job.x.extent.depth;
}

__device__ __forceinline__ void load_patch(const TransposeJob& job, Extent corner, Patch& patch) {
  const int64_t pitch = job.x.extent.depth;
  const uint8_t* source = job.x.data + (corner.lines * pitch) + corner.depth;
#pragma unroll
  for (int i = 0; i < kPadding; ++i) {
    patch[i] = load_global(reinterpret_cast<const uint4*>(source + (i * pitch)));
  }
}

__device__ __forceinline__ void store_transposed(const TransposeJob& job, Extent corner,
                                                 const Patch& patch) {
  uint32_t squares[kWordsInVector][kWordsInVector][4];  // [down][across], 4x4 codes each
#pragma unroll
  for (int i = 0; i < kPadding; ++i) {
    squares[i / 4][0][i % 4] = patch[i].x;
    squares[i / 4][1][i % 4] = patch[i].y;
    squares[i / 4][2][i % 4] = patch[i].z;
    squares[i / 4][3][i % 4] = patch[i].w;
  }
#pragma unroll
  for (auto& band : squares) {
#pragma unroll
    for (auto& square : band) {
      transpose_bytes(square);
    }
  }
  const int64_t pitch = job.x.extent.lines;
  uint8_t* target = job.data + (corner.depth * pitch) + corner.lines;
#pragma unroll
  for (int j = 0; j < kPadding; ++j) {
    store_global(reinterpret_cast<uint4*>(target + (j * pitch)),
                 uint4{squares[0][j / 4][j % 4], squares[1][j / 4][j % 4], squares[2][j / 4][j % 4],
                       squares[3][j / 4][j % 4]});
  }
}

__global__ void __launch_bounds__(kTransposeThreads)
    transpose_kernel(const TORCHFP8_GRID_CONSTANT TransposeJob job, unsigned blocks_across) {
  const Extent corner = patch_corner(blocks_across);
  if (!is_inside(job, corner)) {
    return;
  }
  Patch patch;
  load_patch(job, corner, patch);
  store_transposed(job, corner, patch);
  if (threadIdx.x == 0) {
    transpose_scale(job, corner.lines, corner.depth);
  }
}

// Multiplies the eight codes of two words.
template <Format kFormat>
__device__ __forceinline__ uint2 rescaled(uint2 codes, float multiplier) {
  float values[kOctet];
#pragma unroll
  for (int i = 0; i < kOctet; i += 2) {
    const uint32_t word = i < 4 ? codes.x : codes.y;
    const float2 pair = decode_pair(i % 4 == 0 ? word : word >> 16U, kFormat);
    values[i] = pair.x * multiplier;
    values[i + 1] = pair.y * multiplier;
  }
  return encode_octet<kFormat>(values);
}

// See Note [Transposing MX].
template <Format kFormat>
__global__ void __launch_bounds__(kTransposeThreads)
    transpose_mx_kernel(const TORCHFP8_GRID_CONSTANT TransposeJob job, unsigned blocks_across) {
  const Extent corner = patch_corner(blocks_across);
  if (!is_inside(job, corner)) {
    MxPatch(job, corner.lines, corner.depth).store_scales(job);
    return;
  }
  Patch patch;
  load_patch(job, corner, patch);
  const MxPatch scales(job, corner.lines, corner.depth);
#pragma unroll
  for (int i = 0; i < kPadding; ++i) {
    const float multiplier = scales.multiplier(i);
    const uint2 left = rescaled<kFormat>({patch[i].x, patch[i].y}, multiplier);
    const uint2 right = rescaled<kFormat>({patch[i].z, patch[i].w}, multiplier);
    patch[i] = {left.x, left.y, right.x, right.y};
  }
  store_transposed(job, corner, patch);
  scales.store_scales(job);
}

}  // namespace

void CudaKernels::transpose(const TransposeJob& job) const {
  auto* kernel = transpose_kernel;
  if (job.x.scaling.is_mx()) {
    kernel = job.x.scaling.format == Format::kE4M3 ? transpose_mx_kernel<Format::kE4M3>
                                                   : transpose_mx_kernel<Format::kE5M2>;
  }
  const int64_t across = ceil_div(job.x.extent.depth, kBlock);
  launch(kernel, across * ceil_div(job.x.extent.lines, kBlock), kTransposeThreads, stream_, job,
         static_cast<unsigned>(across));
}

}  // namespace torchfp8::cuda
