// The quantize kernel: every tile shape and both orientations, from one read.
//
// A thread block owns 128x128 elements, and each of its 16x16 threads keeps an 8x8 patch of them
// in registers. A warp's load covers two rows of 128 consecutive elements.
//
//   1. Each thread posts the maxima of its patch's 8 rows and 8 columns in shared memory.
//   2. Threads 0-127 each take a row, and 128-255 a column. They reduce its 16 maxima to tiles,
//      write the scales, and leave multipliers in place of the maxima.
//   3. Each thread converts its patch once for each orientation. Rows go straight out; columns
//      cross shared memory. Either way, eight lanes store 128 consecutive bytes, 16 each.
//
// Traffic per element: the input once, and one byte for each orientation.
#include "cuda/kernels.h"
#include "cuda/line_table.cuh"

namespace torchfp8::cuda {
namespace {

constexpr int kQuantizeThreads = kPatches * kPatches;
constexpr int kVectorsPerLine = kBlock / sizeof(uint4);

// Shared memory allows a third block on an SM only on the data-centre chips.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200
constexpr int kBlocksPerSm = 3;
#else
[[maybe_unused]] constexpr int kBlocksPerSm = 2;  // The harness has no launch bounds.
#endif

struct QuantizeShared {
  LineTable lines[2];  // rows, columns
  union {
    LineTable sums;  // Read in step 2, before step 3 overwrites it.
    alignas(16) uint32_t staged[kBlock][kBlock / 4];
  };
  uint32_t mx_scales[2][kSwizzleGroup / sizeof(uint32_t)];  // As they will lie in memory.
  BlockMax<kQuantizeThreads> measured;
  BlockMax<kQuantizeThreads> supplied[2];
};

template <Dtype kDtype>
struct Patch {
  Octet<kDtype> rows[kOctet];
};

struct Place {
  unsigned block_down;  // The block's position in the matrix.
  unsigned block_across;
  int down;  // The patch's position in the block.
  int across;

  __device__ __forceinline__ int64_t first_row() const { return int64_t{block_down} * kBlock; }
  __device__ __forceinline__ int64_t first_column() const { return int64_t{block_across} * kBlock; }
};

// `kShifted` is for rows of adjacent 16-bit elements that start off the 16-byte boundaries.
template <Dtype kDtype, bool kShifted>
__device__ __forceinline__ Patch<kDtype> load_patch(const Matrix& x, bool vectorizable,
                                                    const Place& at) {
  const int64_t row = at.first_row() + (int64_t{at.down} * kOctet);
  const int64_t column = at.first_column() + (int64_t{at.across} * kOctet);
  const bool has_vectors =
      kShifted ? has_room_to_shift(x, column) : vectorizable && column + kOctet <= x.columns;
  Patch<kDtype> patch;
  if (has_vectors && row + kOctet <= x.rows) {
    // No branch between the loads, so that all are in flight at once.
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const int64_t offset = ((row + i) * x.row_stride) + column;
      if constexpr (kShifted) {  // `row` is a multiple of 8, so the whole grid has the same shifts.
        patch.rows[i] = Octet<kDtype>::load_shifted(x.data, offset, shift_of_row(x, i));
      } else {
        patch.rows[i] = Octet<kDtype>::load(x.data, offset);
      }
    }
  } else {
    Matrix edge = x;
    if constexpr (kShifted) {
      edge.column_stride = 1;  // As a constant, it spares each element's address two registers.
    }
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      patch.rows[i] = load_octet<kDtype>(edge, !kShifted && vectorizable, row + i, column);
    }
  }
  return patch;
}

template <Dtype kDtype>
__device__ __forceinline__ void post_maxima(const Patch<kDtype>& patch, const Place& at,
                                            QuantizeShared& shared) {
  Octet<kDtype> of_column{};
  uint32_t of_patch = 0;
  uint32_t maxima[kOctet];
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    maxima[i] = patch.rows[i].amax();
    of_patch = larger(of_patch, maxima[i]);
    of_column.raise_to(patch.rows[i]);
  }
  shared.lines[0].put(at.across, at.down, maxima);
#pragma unroll
  for (int j = 0; j < kOctet; ++j) {
    maxima[j] = magnitude(of_column[j]);
  }
  shared.lines[1].put(at.down, at.across, maxima);
  shared.measured.put(of_patch);
}

template <Dtype kDtype>
__device__ __forceinline__ void post_sums(const Patch<kDtype>& patch, const Place& at,
                                          QuantizeShared& shared) {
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
  shared.sums.put(at.down, at.across, sums);
}

// The calling thread's row or column, within its block.
struct Line {
  int side;  // 0 for a row.
  unsigned local;
  Extent extent;
  int64_t index;
  int64_t depth;
};

// With the tile a constant, only its own layout's arithmetic is compiled.
template <int kTileRows, int kTileColumns>
__device__ __forceinline__ void settle_runs(const Orientation& given, const Line& line,
                                            QuantizeShared& shared) {
  constexpr Tile kTile{kTileRows, kTileColumns};
  constexpr int kPatchesPerRun = (kTile.spans_axis() ? kBlock : kTileColumns) / kOctet;
  Orientation side = given;
  side.scaling.tile = kTile;
  if (side.scaling.is_mx()) {
    side.scale = nullptr;  // write_mx_scales stores them, a block's at once.
  }
  uint32_t exponents = 0;
  LineTable& table = shared.lines[line.side];
#if __CUDA_ARCH__ >= 1000  // Each form spills registers on the other's GPUs.
#pragma unroll 1
#else
#pragma unroll
#endif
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
    // An MX scale is its multiplier's reciprocal. NaN's exponent, 255, wraps around to itself.
    exponents = (exponents >> 8U) | ((254U - encode_e8m0(from_bits(multiplier))) << 24U);
  }
  if (side.scaling.is_mx()) {
    const int64_t byte = scale_index(side.scaling, {kBlock, kBlock}, line.local, 0);
    shared.mx_scales[line.side][byte / sizeof(uint32_t)] = exponents;
  }
}

// Step 2.
__device__ __forceinline__ void settle_line(const QuantizeJob& job, const Place& at,
                                            QuantizeShared& shared) {
  const bool is_column = threadIdx.x >= kBlock;
  const Orientation& side = is_column ? job.columns : job.rows;
  if (!side.wanted()) {
    return;
  }
  const unsigned local = threadIdx.x % kBlock;
  // From unsigned parts, so that the layouts' divisions compile to bare shifts.
  const Line line{
      .side = is_column ? 1 : 0,
      .local = local,
      .extent = is_column ? Extent{job.x.columns, job.x.rows} : Extent{job.x.rows, job.x.columns},
      .index = (int64_t{is_column ? at.block_across : at.block_down} * kBlock) | local,
      .depth = int64_t{is_column ? at.block_down : at.block_across} * kBlock};
  const Tile tile = side.scaling.tile;
  if (tile.is_tensor()) {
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
__device__ __forceinline__ void write_mx_scales(const QuantizeJob& job, const Place& at,
                                                unsigned blocks_across,
                                                const QuantizeShared& shared) {
  const bool is_column = threadIdx.x >= kBlock;
  const Orientation& side = is_column ? job.columns : job.rows;
  if (side.scaling.is_mx() && side.wanted() && side.scale != nullptr &&
      side.multiplier == nullptr) {
    const int64_t group = is_column
                              ? (at.block_across * ceil_div(job.x.rows, kBlock)) + at.block_down
                              : (int64_t{at.block_down} * blocks_across) + at.block_across;
    const unsigned word = threadIdx.x % kBlock;
    static_cast<uint32_t*>(side.scale)[(group * kBlock) + word] =
        shared.mx_scales[is_column ? 1 : 0][word];
  }
}

template <Format kFormat, Dtype kDtype>
__device__ __forceinline__ void write_rows(const QuantizeJob& job, const Patch<kDtype>& patch,
                                           const Place& at, const QuantizeShared& shared) {
  const bool odd = at.across % 2 != 0;
  const int64_t pitch = padded(job.x.columns);
  const int64_t row = at.first_row() + (int64_t{at.down} * kOctet) + (odd ? 1 : 0);
  const int64_t column = at.first_column() + (int64_t{at.across / 2} * kPadding);
  const bool inside = row < padded(job.x.rows) && column < pitch;
  const auto multipliers = shared.lines[0].get(at.across, at.down);
#pragma unroll
  for (int i = 0; i < kOctet; i += 2) {
    uint2 codes[2];
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      float values[kOctet];
#pragma unroll
      for (int j = 0; j < kOctet; ++j) {
        values[j] = scaled(patch.rows[i + k][j], multipliers[i + k]);
      }
      codes[k] = encode_octet<kFormat>(values);
    }
    // Neighbours trade halves: the even lane stores 16 bytes of one row, the odd lane of the next.
    const uint2 sent = odd ? codes[0] : codes[1];
    const uint2 got{__shfl_xor_sync(kAllLanes, sent.x, 1), __shfl_xor_sync(kAllLanes, sent.y, 1)};
    const uint2 left = odd ? got : codes[0];
    const uint2 right = odd ? codes[1] : got;
    if (inside) {
      store_global(reinterpret_cast<uint4*>(job.rows.data + ((row + i) * pitch) + column),
                   uint4{left.x, left.y, right.x, right.y});
    }
  }
}

// A line's 8-byte slots are permuted by the line's patch, so that half a warp covers all banks.
template <Format kFormat, Dtype kDtype>
__device__ __forceinline__ void stage_columns(const Patch<kDtype>& patch, const Place& at,
                                              QuantizeShared& shared) {
  const auto multipliers = shared.lines[1].get(at.down, at.across);
#pragma unroll
  for (int j = 0; j < kOctet; ++j) {
    const int line = (at.across * kOctet) + j;
    float values[kOctet];
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      values[i] = scaled(patch.rows[i][j], multipliers[j]);
    }
    reinterpret_cast<uint2*>(shared.staged[line])[at.down ^ at.across] =
        encode_octet<kFormat>(values);
  }
}

__device__ __forceinline__ void write_columns(const QuantizeJob& job, const Place& at,
                                              const QuantizeShared& shared) {
  constexpr int kLinesAtOnce = kQuantizeThreads / kVectorsPerLine;
  const int vector = static_cast<int>(threadIdx.x) % kVectorsPerLine;
  const int64_t pitch = padded(job.x.rows);
  const int64_t depth = at.first_row() + (int64_t{vector} * kPadding);
#pragma unroll
  for (int first = 0; first < kBlock; first += kLinesAtOnce) {
    const int local = first + (static_cast<int>(threadIdx.x) / kVectorsPerLine);
    const int patch = local / kOctet;
    const uint4 v = reinterpret_cast<const uint4*>(shared.staged[local])[vector ^ (patch / 2)];
    const int64_t line = at.first_column() + local;
    if (line < padded(job.x.columns) && depth < pitch) {
      store_global(reinterpret_cast<uint4*>(job.columns.data + (line * pitch) + depth),
                   patch % 2 == 0 ? v : uint4{v.z, v.w, v.x, v.y});
    }
  }
}

template <Dtype kDtype, bool kShifted>
__global__ void __launch_bounds__(kQuantizeThreads, kDtype == Dtype::kFloat32 ? 2 : kBlocksPerSm)
    quantize_kernel(const TORCHFP8_GRID_CONSTANT QuantizeJob job, bool vectorizable,
                    unsigned blocks_across) {
  TORCHFP8_SHARED(QuantizeShared, shared);
  // Last block first: whatever wrote or measured x just now left its end in the L2 cache.
  const unsigned block = gridDim.x - 1 - blockIdx.x;
  const Place at{block / blocks_across, block % blocks_across,
                 static_cast<int>(threadIdx.x) / kPatches,
                 static_cast<int>(threadIdx.x) % kPatches};
  const Patch<kDtype> patch = load_patch<kDtype, kShifted>(job.x, vectorizable, at);

  if (job.rows.amax != nullptr && job.rows.scaling.tile.is_tensor()) {
    shared.supplied[0].put_all(job.rows.amax, job.rows.candidates);
  }
  if (job.columns.amax != nullptr && job.columns.scaling.tile.is_tensor()) {
    shared.supplied[1].put_all(job.columns.amax, job.columns.candidates);
  }
  if (job.rows.measures() || job.columns.measures() || job.block_amax != nullptr) {
    post_maxima(patch, at, shared);
  }
  if (job.column_sums != nullptr) {
    post_sums(patch, at, shared);
  }
  __syncthreads();

  settle_line(job, at, shared);
  if (job.block_amax != nullptr && threadIdx.x == 0) {
    job.block_amax[block] = from_bits(shared.measured.get());
  }
  const int64_t summed = at.first_column() + threadIdx.x;
  if (job.column_sums != nullptr && threadIdx.x < kBlock && summed < job.x.columns) {
    float sum = 0;
#pragma unroll
    for (int down = 0; down < kPatches; ++down) {
      sum += from_bits(shared.sums.at(down, threadIdx.x));
    }
    job.column_sums[(at.block_down * job.x.columns) + summed] = sum;
  }
  __syncthreads();

  write_mx_scales(job, at, blocks_across, shared);
  if (job.rows.data != nullptr) {
    if (job.rows.scaling.format == Format::kE4M3) {
      write_rows<Format::kE4M3>(job, patch, at, shared);
    } else {
      write_rows<Format::kE5M2>(job, patch, at, shared);
    }
  }
  if (job.columns.data != nullptr) {
    if (job.columns.scaling.format == Format::kE4M3) {
      stage_columns<Format::kE4M3>(patch, at, shared);
    } else {
      stage_columns<Format::kE5M2>(patch, at, shared);
    }
    __syncthreads();
    write_columns(job, at, shared);
  }
}

// Whole lines are measured by atomics, which start from zero. Adjacent buffers take one memset.
void clear_line_amaxes(const QuantizeJob& job, cudaStream_t stream) {
  const auto count = [](const Orientation& side, int64_t lines) {
    return side.measures() && side.scaling.tile.spans_axis() ? lines : 0;
  };
  const int64_t rows = count(job.rows, job.x.rows);
  const int64_t columns = count(job.columns, job.x.columns);
  if (rows > 0 && columns > 0 &&
      (job.rows.tile_amax + rows == job.columns.tile_amax ||
       job.columns.tile_amax + columns == job.rows.tile_amax)) {
    clear(smaller(job.rows.tile_amax, job.columns.tile_amax), (rows + columns) * sizeof(float),
          stream);
    return;
  }
  if (rows > 0) {
    clear(job.rows.tile_amax, rows * sizeof(float), stream);
  }
  if (columns > 0) {
    clear(job.columns.tile_amax, columns * sizeof(float), stream);
  }
}

}  // namespace

void CudaKernels::quantize(const QuantizeJob& job) const {
  clear_line_amaxes(job, stream_);
  const int64_t across = ceil_div(job.x.columns, kBlock);
  const bool vectorizable = is_vectorizable(job.x);
  with_dtype(job.x.dtype, [&]<Dtype kDtype>() {
    constexpr bool kCanShift = kDtype != Dtype::kFloat32;
    const bool shifted = !vectorizable && job.x.column_stride == 1;
    launch(shifted ? quantize_kernel<kDtype, kCanShift> : quantize_kernel<kDtype, false>,
           across * ceil_div(job.x.rows, kBlock), kQuantizeThreads, stream_, job, vectorizable,
           static_cast<unsigned>(across));
  });
}

}  // namespace torchfp8::cuda
