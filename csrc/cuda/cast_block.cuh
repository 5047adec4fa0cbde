// The cast of one block that lies in registers: every tile shape and both orientations. It is the
// end of the quantize kernel, and of each producer that writes FP8.
//
//   1. Each thread posts the maxima of its patch's 8 rows and 8 columns in shared memory.
//   2. Threads 0-127 each take a row, and 128-255 a column. They reduce its 16 maxima to tiles,
//      write the scales, and leave multipliers in place of the maxima.
//   3. Each thread converts its patch once for each orientation. Rows go straight out; columns
//      cross shared memory. Either way, eight lanes store 128 consecutive bytes, 16 each.
//
// Traffic per element: one byte for each orientation.
#pragma once

#include "cuda/patch.cuh"

namespace torchfp8::cuda {

constexpr int kVectorsPerLine = kBlock / sizeof(uint4);

// Shared memory allows a third block on an SM only on the data-centre chips.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200
constexpr int kCastBlocksPerSm = 3;
#else
[[maybe_unused]] constexpr int kCastBlocksPerSm = 2;  // The harness has no launch bounds.
#endif

// How far the loop over a line's runs is unrolled. Each choice spills registers on the other's
// GPUs.
#if __CUDA_ARCH__ >= 1000
constexpr int kRunsAtOnce = 1;
#else
[[maybe_unused]] constexpr int kRunsAtOnce = kBlock / 32;
#endif

struct CastShared {
  LineTable lines[2];  // rows, columns
  union {
    LineTable sums;  // Read in step 2, before step 3 overwrites it.
    alignas(16) uint32_t staged[kBlock][kBlock / 4];
  };
  uint32_t mx_scales[2][kSwizzleGroup / sizeof(uint32_t)];  // As they will lie in memory.
  BlockMax<kCastThreads> measured;
  BlockMax<kCastThreads> supplied[2];
};

template <Dtype kDtype>
__device__ __forceinline__ void post_maxima(const Patch<kDtype>& patch, CastShared& shared) {
  Octet<kDtype> of_column{};
  uint32_t of_patch = 0;
  uint32_t maxima[kOctet];
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    maxima[i] = patch.rows[i].amax();
    of_patch = larger(of_patch, maxima[i]);
    of_column.raise_to(patch.rows[i]);
  }
  shared.lines[0].put(patch_across(), patch_down(), maxima);
#pragma unroll
  for (int j = 0; j < kOctet; ++j) {
    maxima[j] = magnitude(of_column[j]);
  }
  shared.lines[1].put(patch_down(), patch_across(), maxima);
  shared.measured.put(of_patch);
}

template <Dtype kDtype>
__device__ __forceinline__ void post_sums(const Patch<kDtype>& patch, CastShared& shared) {
  uint32_t sums[kOctet];
#pragma unroll
  for (int j = 0; j < kOctet; ++j) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      sum += patch.rows[i][j];
    }
    sums[j] = to_bits(sum);
  }
  shared.sums.put(patch_down(), patch_across(), sums);
}

// The calling thread's row or column, within its block.
struct Line {
  int side;  // 0 for a row.
  unsigned local;
  Extent extent;
  int64_t index;
  int64_t depth;
};

// An MX scale is its multiplier's reciprocal. NaN's exponent, 255, wraps around to itself.
__device__ __forceinline__ uint32_t with_next_mx_scale(uint32_t exponents, uint32_t multiplier) {
  return (exponents >> 8U) | ((254U - encode_e8m0(from_bits(multiplier))) << 24U);
}

__device__ __forceinline__ void post_mx_scales(const Line& line, uint32_t exponents,
                                               CastShared& shared) {
  constexpr Scaling kMx{.tile = {.rows = 1, .columns = 32}, .rounding = Rounding::kE8M0};
  const int64_t byte = scale_index(kMx, {kBlock, kBlock}, line.local, 0);
  shared.mx_scales[line.side][byte / sizeof(uint32_t)] = exponents;
}

// With the tile a constant, only its own layout's arithmetic is compiled.
template <int kTileRows, int kTileColumns>
__device__ __forceinline__ void settle_runs(const Orientation& given, const Line& line,
                                            CastShared& shared) {
  constexpr Tile kTile{kTileRows, kTileColumns};
  constexpr int kPatchesPerRun = (kTile.spans_axis() ? kBlock : kTileColumns) / kOctet;
  Orientation side = given;
  side.scaling.tile = kTile;
  if (side.scaling.is_mx()) {
    side.scale = nullptr;  // write_mx_scales stores them, a block's at once.
  }
  uint32_t exponents = 0;
  LineTable& table = shared.lines[line.side];
#pragma unroll kRunsAtOnce
  for (int first = 0; first < kPatches; first += kPatchesPerRun) {
    uint32_t amax = 0;
    if constexpr (kTile.is_tensor()) {
      amax = side.amax != nullptr ? shared.supplied[line.side].get() : 0;
    } else if constexpr (kTile.is_square()) {
      amax = side.measures() ? shared.measured.get() : 0;
    } else if (side.measures()) {
#pragma unroll
      for (int i = 0; i < kPatchesPerRun; ++i) {
        amax = larger(amax, table.at(first + i, line.local));
      }
    }
    if (kTile.is_row() && side.measures()) {
      // An integer maximum is the same in whatever order the blocks arrive.
      if (line.index < line.extent.lines) {
        atomicMax(reinterpret_cast<uint32_t*>(side.tile_amax) + line.index, amax);
      }
      return;
    }
    const uint32_t multiplier = to_bits(
        settle_run(side, line.extent, line.index, line.depth + (int64_t{first} * kOctet), amax));
#pragma unroll
    for (int i = 0; i < kPatchesPerRun; ++i) {
      table.at(first + i, line.local) = multiplier;
    }
    exponents = with_next_mx_scale(exponents, multiplier);
  }
  if (side.scaling.is_mx()) {
    post_mx_scales(line, exponents, shared);
  }
}

// What settle_runs does for MXFP8 as the preset has it: measured, rounded up, and with no amax to
// report. That needs no division and no place in a matrix, and so a third of the instructions.
__device__ __forceinline__ void settle_mx_runs(Format format, const Line& line,
                                               CastShared& shared) {
  const Scaling scaling{.format = format, .rounding = Rounding::kE8M0};
  constexpr int kPatchesPerRun = 32 / kOctet;
  LineTable& table = shared.lines[line.side];
  uint32_t exponents = 0;
#pragma unroll kRunsAtOnce
  for (int first = 0; first < kPatches; first += kPatchesPerRun) {
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < kPatchesPerRun; ++i) {
      amax = larger(amax, table.at(first + i, line.local));
    }
    const uint32_t multiplier = to_bits(factors_for(amax, scaling).multiplier);
#pragma unroll
    for (int i = 0; i < kPatchesPerRun; ++i) {
      table.at(first + i, line.local) = multiplier;
    }
    exponents = with_next_mx_scale(exponents, multiplier);
  }
  post_mx_scales(line, exponents, shared);
}

// Step 2.
__device__ __forceinline__ void settle_line(const CastTarget& target, const BlockPlace& at,
                                            CastShared& shared) {
  const bool is_column = threadIdx.x >= kBlock;
  const Orientation& side = is_column ? target.columns : target.rows;
  if (!side.wanted()) {
    return;
  }
  const unsigned local = threadIdx.x % kBlock;
  // From unsigned parts, so that the layouts' divisions compile to bare shifts.
  const Line line{.side = is_column ? 1 : 0,
                  .local = local,
                  .extent = is_column ? Extent{target.width, target.height}
                                      : Extent{target.height, target.width},
                  .index = (int64_t{is_column ? at.across : at.down} * kBlock) | local,
                  .depth = int64_t{is_column ? at.down : at.across} * kBlock};
  const Tile tile = side.scaling.tile;
  if (tile.columns == 32 && side.scaling.rounding == Rounding::kE8M0 && side.measures() &&
      side.tile_amax == nullptr) {
    settle_mx_runs(side.scaling.format, line, shared);
  } else if (tile.is_tensor()) {
    settle_runs<0, 0>(side, line, shared);
  } else if (tile.is_row()) {
    settle_runs<1, 0>(side, line, shared);
  } else if (tile.is_square()) {
    settle_runs<kBlock, kBlock>(side, line, shared);
  } else if (tile.columns == kBlock) {
    settle_runs<1, kBlock>(side, line, shared);
  } else {
    settle_runs<1, 32>(side, line, shared);
  }
}

// A block's MX scales are 512 adjacent bytes for each orientation, and a thread stores four.
__device__ __forceinline__ void write_mx_scales(const CastTarget& target, const BlockPlace& at,
                                                const CastShared& shared) {
  const bool is_column = threadIdx.x >= kBlock;
  const Orientation& side = is_column ? target.columns : target.rows;
  if (side.scaling.is_mx() && side.wanted() && side.scale != nullptr &&
      side.multiplier == nullptr) {
    const int64_t group =
        is_column ? (at.across * ceil_div(target.height, kBlock)) + at.down : at.index;
    const unsigned word = threadIdx.x % kBlock;
    static_cast<uint32_t*>(side.scale)[(group * kBlock) + word] =
        shared.mx_scales[is_column ? 1 : 0][word];
  }
}

// This and stage_columns take a patch with NaN for infinity, and so give what `scaled` does.
template <Format kFormat, bool kEndsAnywhere, Dtype kDtype>
__device__ __forceinline__ void write_rows(const CastTarget& target, const Patch<kDtype>& patch,
                                           const BlockPlace& at, const CastShared& shared) {
  const bool odd = patch_across() % 2 != 0;
  const int64_t pitch = padded(target.width);
  const int64_t row = at.first_row() + (int64_t{patch_down()} * kOctet) + (odd ? 1 : 0);
  const int64_t column = at.first_column() + (int64_t{patch_across() / 2} * kPadding);
  const bool inside = row < padded(target.height) && column < pitch;
  const int64_t rows_left = kEndsAnywhere ? target.rows_written - row : kOctet;
  const auto multipliers = shared.lines[0].get(patch_across(), patch_down());
  int64_t offset = (row * pitch) + column;
#pragma unroll
  for (int i = 0; i < kOctet; i += 2, offset += 2 * pitch) {
    uint2 codes[2];
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      float values[kOctet];
#pragma unroll
      for (int j = 0; j < kOctet; ++j) {
        values[j] = patch.rows[i + k][j] * multipliers[i + k];
      }
      codes[k] = encode_octet<kFormat>(values);
    }
    // Neighbours trade halves: the even lane stores 16 bytes of one row, the odd lane of the next.
    const uint2 sent = odd ? codes[0] : codes[1];
    const uint2 got{__shfl_xor_sync(kAllLanes, sent.x, 1), __shfl_xor_sync(kAllLanes, sent.y, 1)};
    const uint2 left = odd ? got : codes[0];
    const uint2 right = odd ? codes[1] : got;
    if (inside && i < rows_left) {
      store_global(reinterpret_cast<uint4*>(target.rows.data + offset),
                   uint4{left.x, left.y, right.x, right.y});
    }
  }
}

// A line's 8-byte slots are permuted by the line's patch, so that half a warp covers all banks.
template <Format kFormat, Dtype kDtype>
__device__ __forceinline__ void stage_columns(const Patch<kDtype>& patch, CastShared& shared) {
  const auto multipliers = shared.lines[1].get(patch_down(), patch_across());
#pragma unroll
  for (int j = 0; j < kOctet; ++j) {
    const int line = (patch_across() * kOctet) + j;
    float values[kOctet];
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      values[i] = patch.rows[i][j] * multipliers[j];
    }
    reinterpret_cast<uint2*>(shared.staged[line])[patch_down() ^ patch_across()] =
        encode_octet<kFormat>(values);
  }
}

__device__ __forceinline__ void write_columns(const CastTarget& target, const BlockPlace& at,
                                              const CastShared& shared) {
  constexpr int kLinesAtOnce = kCastThreads / kVectorsPerLine;
  const unsigned vector = threadIdx.x % kVectorsPerLine;
  const int64_t pitch = target.columns_pitch;
  const int64_t depth = at.first_row() + (int64_t{vector} * kPadding);
#pragma unroll
  for (int first = 0; first < kBlock; first += kLinesAtOnce) {
    const unsigned local = first + (threadIdx.x / kVectorsPerLine);
    const unsigned patch = local / kOctet;
    const uint4 v = reinterpret_cast<const uint4*>(shared.staged[local])[vector ^ (patch / 2)];
    const int64_t line = at.first_column() + local;
    if (line < padded(target.width) && depth < padded(target.height)) {
      store_global(reinterpret_cast<uint4*>(target.columns.data + (line * pitch) + depth),
                   patch % 2 == 0 ? v : uint4{v.z, v.w, v.x, v.y});
    }
  }
}

template <int kThreads>
__device__ __forceinline__ void post_supplied(const Orientation& side, BlockMax<kThreads>& amax) {
  const bool is_known = side.is_known();
  amax.put_all(is_known ? side.known : side.amax, is_known ? 1 : side.candidates);
}

// The whole thread block calls this. `patch` has zeros outside the target's matrix. A barrier must
// come before the next use of `shared`. `kEndsAnywhere` is for a target that sets `rows_written`.
template <bool kEndsAnywhere = false, Dtype kDtype>
__device__ __forceinline__ void cast_block(const Patch<kDtype>& patch, const CastTarget& target,
                                           const BlockPlace& at, CastShared& shared) {
  if (target.rows.amax != nullptr && target.rows.scaling.tile.is_tensor()) {
    post_supplied(target.rows, shared.supplied[0]);
  }
  if (target.columns.amax != nullptr && target.columns.scaling.tile.is_tensor()) {
    post_supplied(target.columns, shared.supplied[1]);
  }
  if (target.rows.measures() || target.columns.measures() || target.block_amax != nullptr) {
    post_maxima(patch, shared);
  }
  if (target.column_sums != nullptr) {
    post_sums(patch, shared);
  }
  const Patch<kDtype> marked = patch.with_nan_for_infinity();
  __syncthreads();

  if (target.block_amax != nullptr && threadIdx.x == 0) {
    target.block_amax[at.index] = from_bits(shared.measured.get());
  }
  const int64_t summed = at.first_column() + threadIdx.x;
  if (target.column_sums != nullptr && threadIdx.x < kBlock && summed < target.width) {
    float sum = 0;
#pragma unroll
    for (int down = 0; down < kPatches; ++down) {
      sum += from_bits(shared.sums.at(down, threadIdx.x));
    }
    target.column_sums[(at.down * target.width) + summed] = sum;
  }
  settle_line(target, at, shared);  // Last, so that the above holds no register meanwhile.
  __syncthreads();

  write_mx_scales(target, at, shared);
  if (target.rows.data != nullptr) {
    if (target.rows.scaling.format == Format::kE4M3) {
      write_rows<Format::kE4M3, kEndsAnywhere>(target, marked, at, shared);
    } else {
      write_rows<Format::kE5M2, kEndsAnywhere>(target, marked, at, shared);
    }
  }
  if (target.columns.data != nullptr) {
    if (target.columns.scaling.format == Format::kE4M3) {
      stage_columns<Format::kE4M3>(marked, shared);
    } else {
      stage_columns<Format::kE5M2>(marked, shared);
    }
    __syncthreads();
    write_columns(target, at, shared);
  }
}

// Whole lines are measured by atomics, which start from zero. Adjacent buffers take one memset.
inline void clear_line_amaxes(const CastTarget& target, cudaStream_t stream) {
  const auto count = [](const Orientation& side, int64_t lines) {
    return side.measures() && side.scaling.tile.spans_axis() ? lines : 0;
  };
  const int64_t rows = count(target.rows, target.height);
  const int64_t columns = count(target.columns, target.width);
  if (rows > 0 && columns > 0 &&
      (target.rows.tile_amax + rows == target.columns.tile_amax ||
       target.columns.tile_amax + columns == target.rows.tile_amax)) {
    clear(smaller(target.rows.tile_amax, target.columns.tile_amax),
          (rows + columns) * sizeof(float), stream);
    return;
  }
  if (rows > 0) {
    clear(target.rows.tile_amax, rows * sizeof(float), stream);
  }
  if (columns > 0) {
    clear(target.columns.tile_amax, columns * sizeof(float), stream);
  }
}

}  // namespace torchfp8::cuda
