// An MLP's activation, written straight to FP8. A thread block owns 128x128 elements, and a thread
// a patch of 8x8. The arithmetic loops over a patch's rows, and backward casts its three results in
// three turns of one loop: unrolled, the code would overflow the instruction cache.
//
// Traffic per element, in bf16: forward reads 4 bytes, and writes 2 to save and 1 of the hidden
// activation. Backward reads 4, and writes both gradients both ways and the hidden columns, 5.
#include "cuda/activation_reader.cuh"
#include "cuda/cast_block.cuh"
#include "cuda/kernels.h"
#include "cuda/producer.cuh"

namespace torchfp8::cuda {
namespace {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000  // There, two blocks' registers would spill.
constexpr int kFloat16BlocksPerSm = 1;
#else
constexpr int kFloat16BlocksPerSm = 2;
#endif
template <Dtype kDtype>
constexpr int kActivationBlocksPerSm =
    kDtype == Dtype::kFloat32 ? 1 : (kDtype == Dtype::kFloat16 ? kFloat16BlocksPerSm : 2);

// The first element of the calling thread's patch.
struct Corner {
  int64_t row;
  int64_t column;
  int rows;  // Of the patch's, those within the matrix. None if it lies to the right of that.

  __device__ __forceinline__ Corner(const Matrix& shape, const BlockPlace& at)
      : row(at.first_row() + (int64_t{patch_down()} * kOctet)),
        column(at.first_column() + (int64_t{patch_across()} * kOctet)),
        rows(column < shape.columns ? static_cast<int>(smaller<int64_t>(shape.rows - row, kOctet))
                                    : 0) {}
};

// Zeros outside the matrix.
template <Dtype kDtype>
__device__ __forceinline__ Patch<kDtype> load_rows(const Matrix& x, const Corner& corner) {
  Patch<kDtype> patch{};
  int64_t offset = (corner.row * x.row_stride) + corner.column;
#pragma unroll
  for (int i = 0; i < kOctet; ++i, offset += x.row_stride) {
    if (i < corner.rows) {
      patch.rows[i] = Octet<kDtype>::load(x.data, offset);
    }
  }
  return patch;
}

// Calls `work(i, row)` for each row, which it may change, in a loop with code for only `kAtOnce`.
// Registers have no run-time index, so the rows rotate through the first places.
template <int kAtOnce, Dtype kDtype, class Work>
__device__ __forceinline__ void for_each_row(Patch<kDtype>& patch, const Work& work) {
#pragma unroll 1
  for (int first = 0; first < kOctet; first += kAtOnce) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      work(first + i, patch.rows[i]);
    }
    const Patch<kDtype> before = patch;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      patch.rows[i] = before.rows[(i + kAtOnce) % kOctet];
    }
  }
}

template <Dtype kDtype>
__device__ __forceinline__ void store_patch(Patch<kDtype> patch, const Matrix& shape,
                                            const ActivationOutput& output, const BlockPlace& at) {
  const Corner corner(shape, at);
  const int64_t count = shape.columns - corner.column;
  const int64_t offset = (corner.row * output.width) + output.first_column + corner.column;
  if (count >= kOctet && (output.width | output.first_column) % kOctet == 0) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (i < corner.rows) {
        patch.rows[i].store(output.values, offset + (i * output.width));
      }
    }
  } else {
    for_each_row<1>(patch, [&](int i, const Octet<kDtype>& row) {
      if (i < corner.rows) {
        row.scatter(output.values, offset + (i * output.width), count);
      }
    });
  }
}

// The whole block calls this.
template <Dtype kDtype>
__device__ __forceinline__ void write_result(const Patch<kDtype>& patch, const Matrix& shape,
                                             const ActivationOutput& output, const BlockPlace& at,
                                             CastShared& shared) {
  if (output.values != nullptr) {
    store_patch(patch, shape, output, at);
  }
  if (output.is_cast()) {
    cast_block(patch, output.target(shape.rows), output.place_of(at), shared);
  }
}

// The cast of an input to be saved. Half a warp holds each of its tiles, so it needs no barrier: a
// thread passes its multipliers to the last step through its own place in the table.
template <Dtype kDtype>
__device__ __forceinline__ void save_patch(const Patch<kDtype>& patch, const Matrix& shape,
                                           const ActivationOutput& output, const BlockPlace& at,
                                           CastShared& shared) {
  if (output.rows.data == nullptr) {
    return;
  }
  uint32_t words[kOctet];
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    words[i] = patch.rows[i].amax();
  }
  transpose_in_groups(words);  // Each lane now has one row's maxima, from eight patches.
  uint32_t amax = 0;
#pragma unroll
  for (const uint32_t word : words) {
    amax = larger(amax, word);
  }
  amax = larger(amax, __shfl_xor_sync(kAllLanes, amax, kOctet));
  constexpr Scaling kScaling = kSavedScaling;
  const Orientation side{.scaling = kScaling,
                         .data = output.rows.data,
                         .scale = patch_across() < kOctet ? output.rows.scale : nullptr};
  const int64_t row = Corner(shape, at).row + (patch_across() % kOctet);
  const float multiplier =
      settle_run(side, {shape.rows, shape.columns}, row, at.first_column(), amax);
#pragma unroll
  for (uint32_t& word : words) {
    word = to_bits(multiplier);
  }
  transpose_in_groups(words);
  shared.lines[0].put(patch_across(), patch_down(), words);
  write_rows<kScaling.format, false>(output.target(shape.rows), patch.with_nan_for_infinity(), at,
                                     shared);
}

// Last block first: the kernel before has left the end of its matrix in the L2 cache.
__device__ __forceinline__ BlockPlace own_block(unsigned blocks_across) {
  return BlockPlace::at(gridDim.x - 1 - blockIdx.x, blocks_across);
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kCastThreads, kActivationBlocksPerSm<kDtype>)
    activation_kernel(const TORCHFP8_GRID_CONSTANT ActivationJob job, unsigned blocks_across) {
  TORCHFP8_SHARED(CastShared, shared);
  const Matrix& shape = job.gate.x;
  const BlockPlace at = own_block(blocks_across);
  Patch<kDtype> patch = load_rows<kDtype>(job.gate.x, Corner(shape, at));
  const Patch<kDtype> up =
      job.up.exists() ? load_rows<kDtype>(job.up.x, Corner(shape, at)) : Patch<kDtype>{};
  save_patch(patch, shape, job.outputs[kOfGate], at, shared);
  save_patch(up, shape, job.outputs[kOfUp], at, shared);
  with_function(job.activation, [&](const auto& function) {
    for_each_row<2>(patch, [&](int /*i*/, Octet<kDtype>& row) { row = activated(function, row); });
  });
  if (job.up.exists()) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      patch.rows[i] = patch.rows[i].times(up.rows[i]);
    }
  }
  write_result(patch, shape, job.outputs[kHidden], at, shared);
}

// Where backward's results wait for their casts, since three patches would leave registers for
// only one block on an SM. The first has gone to the registers before a cast needs its place.
template <Dtype kDtype>
struct BackwardShared {
  using Rows = SharedOctets<kDtype, kCastThreads>[kOctet];

  union {
    CastShared cast;
    Rows first;
  };
  // Absent if the device has no room for them. Each result is then computed in its own turn.
  Rows later[kActivationResults - 1];

  __device__ __forceinline__ Rows& rows_of(int result, bool holds_all) {
    return holds_all && result > 0 ? later[result - 1] : first;
  }
};

// Leaves the thread's patch of every result in shared memory, or else that of `wanted`.
template <Dtype kDtype>
__device__ __forceinline__ void compute_patches(const ActivationJob& job, const Corner& corner,
                                                int wanted, bool holds_all,
                                                BackwardShared<kDtype>& shared) {
  const auto put = [&](int i, const Octet<kDtype>(&rows)[kActivationResults]) {
    if (holds_all) {
      shared.first[i].put(rows[kOfGate]);
      shared.later[0][i].put(rows[kOfUp]);
      shared.later[1][i].put(rows[kHidden]);
    } else {
      // Each overwrites the one before, so that no index is left to run time.
#pragma unroll
      for (int result = 0; result < kActivationResults; ++result) {
        if (result <= wanted) {
          shared.first[i].put(rows[result]);
        }
      }
    }
  };
  if (corner.rows > 0) {
    RowReader<kDtype, true> reader(job, corner.row, corner.column, 1);
    if (corner.rows == kOctet) {
#pragma unroll
      for (int i = 1; i < kOctet; ++i) {
        reader.prefetch(i);
      }
    }
#pragma unroll 1
    for (int i = 0; i < corner.rows; ++i) {
      const BackwardInputs inputs = reader.take(i + 1 < corner.rows);
      Curves curves;
      with_function(job.activation,
                    [&](const auto& function) { curves = Curves::of(function, inputs.gate); });
      put(i, BackwardResults<kDtype>(curves, inputs).of);
    }
  }
#pragma unroll 1
  for (int i = larger(corner.rows, 0); i < kOctet; ++i) {
    put(i, {});
  }
}

// `written` has a bit for each result that is_written().
template <Dtype kDtype>
__global__ void __launch_bounds__(kCastThreads, kActivationBlocksPerSm<kDtype>)
    activation_backward_kernel(const TORCHFP8_GRID_CONSTANT ActivationJob job,
                               unsigned blocks_across, unsigned written, bool holds_all) {
  TORCHFP8_DYNAMIC_SHARED(BackwardShared<kDtype>, shared);
  const BlockPlace block = own_block(blocks_across);
  bool is_computed = false;
#pragma unroll 1
  for (int result = 0; result < kActivationResults; ++result) {
    if ((written & (1U << result)) == 0) {
      continue;
    }
    // Each turn works its addresses out anew: keeping them would take registers that there are not.
    const BlockPlace at{anew(block.down), anew(block.across), block.index};
    if (!is_computed) {
      compute_patches(job, Corner(job.gate.x, at), result, holds_all, shared);
      is_computed = holds_all;
    }
    Patch<kDtype> patch;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      patch.rows[i] = shared.rows_of(result, holds_all)[i].get();
    }
    __syncthreads();  // Nobody still needs `first`, or what the cast before left there.
    write_result(patch, job.gate.x, job.outputs[result], at, shared.cast);
    if (!holds_all) {
      __syncthreads();
    }
  }
}

}  // namespace

void CudaKernels::activate(const ActivationJob& job) const {
  const Matrix& shape = job.gate.x;
  for (const ActivationOutput& output : job.outputs) {
    clear_line_amaxes(output.target(shape.rows), stream_);
  }
  const int64_t across = ceil_div(shape.columns, kBlock);
  const int64_t blocks = across * ceil_div(shape.rows, kBlock);
  with_dtype(shape.dtype, [&]<Dtype kDtype>() {
    if (!job.is_backward()) {
      launch(activation_kernel<kDtype>, blocks, kCastThreads, stream_, job,
             static_cast<unsigned>(across));
      return;
    }
    unsigned written = 0;
    for (int result = 0; result < kActivationResults; ++result) {
      written |= job.outputs[result].is_written() ? 1U << result : 0;
    }
    using Shared = BackwardShared<kDtype>;
    const bool holds_all = sizeof(Shared) <= shared_limit();
    launch_with_shared(activation_backward_kernel<kDtype>, blocks, kCastThreads,
                       sizeof(Shared) - (holds_all ? 0 : sizeof(Shared::later)), stream_, job,
                       static_cast<unsigned>(across), written, holds_all);
  });
}

}  // namespace torchfp8::cuda
