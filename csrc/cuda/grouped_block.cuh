// One block of 128x128 elements within one group, and its cast: the frame of the experts' kernels.
#pragma once

#include <new>

#include "core/grouped_job.h"
#include "cuda/cast_block.cuh"

namespace torchfp8::cuda {

struct GroupedShared {
  CastShared cast;
  // The group's two Orientations. Threads choose between them at run time, which in registers would
  // need a stack. They are bytes because shared memory takes no type that has initializers.
  alignas(Orientation) unsigned char sides[2][sizeof(Orientation)];
};

// The calling thread block's. The grid has the most blocks that any offsets need.
struct GroupedBlock {
  Group group;
  BlockPlace at;

  __device__ __forceinline__ GroupedBlock(const GroupedQuantizeJob& job, unsigned blocks_across) {
    // Last block first: whatever wrote or measured the input just now left its end in the L2 cache.
    const BlockPlace whole = BlockPlace::at(gridDim.x - 1 - blockIdx.x, blocks_across);
    group = group_at(job, whole.down);
    at = place_in(group, whole, blocks_across);
  }

  __device__ __forceinline__ bool exists() const { return group.index != kNoGroup; }

  // The whole block calls this. `column_sums` are the group's, or null.
  template <Dtype kDtype>
  __device__ __forceinline__ void cast(const Patch<kDtype>& patch, const GroupedQuantizeJob& job,
                                       float* column_sums, GroupedShared& shared) const {
    // Two warps work these out, while a patch's loads may still be in flight.
    if (threadIdx.x == 0) {
      new (shared.sides[0]) Orientation(rows_of(job, group));
    } else if (threadIdx.x == kWarp) {
      new (shared.sides[1]) Orientation(columns_of(job, group));
    }
    __syncthreads();
    const auto* sides = reinterpret_cast<const Orientation*>(shared.sides);
    cast_block</*kEndsAnywhere=*/true>(
        patch, target_of(job, group, sides[0], sides[1], column_sums), at, shared.cast);
  }
};

// Where the calling thread's patch lies in a group that has rows. Outside the group it reads the
// nearest elements and drops them, so that no branch comes between its loads.
struct PatchCorner {
  int row;
  int last_row;
  int rows;  // Of the patch's, those within the group. None if it lies to the right of that.
  int64_t column;

  __device__ __forceinline__ PatchCorner(const GroupedBlock& block, int64_t width)
      : row(static_cast<int>(block.at.first_row()) + (patch_down() * kOctet)),
        last_row(block.group.rows - 1) {
    const int64_t own = block.at.first_column() + (int64_t{patch_across()} * kOctet);
    rows = own < width ? block.group.rows - row : 0;
    column = own < width ? own : 0;
  }

  __device__ __forceinline__ int readable_row(int i) const { return smaller(row + i, last_row); }

  template <Dtype kDtype>
  __device__ __forceinline__ Octet<kDtype> kept(int i, Octet<kDtype> octet) const {
#pragma unroll
    for (uint32_t& word : octet.words) {
      word = i < rows ? word : 0;
    }
    return octet;
  }
};

}  // namespace torchfp8::cuda
