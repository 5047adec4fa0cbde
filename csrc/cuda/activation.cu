// An MLP's activation, written straight to FP8. A thread block owns 128x128 elements, and a thread
// holds two patches at most: a third would leave room for only one block on an SM. Backward casts
// its three results in three turns of one loop, so that the cast's code exists once.
//
// Traffic per element, in bf16: forward reads 4 bytes, and writes 2 to save and 1 of the hidden
// activation. Backward reads 4, and writes both gradients both ways and the hidden columns, 5.
#include "cuda/activation.cuh"
#include "cuda/cast_block.cuh"
#include "cuda/kernels.h"
#include "cuda/producer.cuh"

namespace torchfp8::cuda {
namespace {

// With the registers of two blocks, the code for Blackwell would spill.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
constexpr int kMostBlocksPerSm = 1;
#else
constexpr int kMostBlocksPerSm = 2;
#endif
template <Dtype kDtype>
constexpr int kActivationBlocksPerSm = kDtype == Dtype::kFloat32 ? 1 : kMostBlocksPerSm;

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

// Zeros outside the matrix, and ones if that is absent.
template <Dtype kDtype>
__device__ __forceinline__ Octet<kDtype> load_row(const Matrix& x, const Corner& corner, int i) {
  Octet<kDtype> row = x.data == nullptr ? ones<kDtype>() : Octet<kDtype>{};
  if (x.data != nullptr && i < corner.rows) {
    row = Octet<kDtype>::load(x.data, ((corner.row + i) * x.row_stride) + corner.column);
  }
  return row;
}

template <Dtype kDtype>
__device__ __forceinline__ Patch<kDtype> load_rows(const Matrix& x, const Corner& corner) {
  Patch<kDtype> patch;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    patch.rows[i] = load_row<kDtype>(x, corner, i);
  }
  return patch;
}

template <Dtype kDtype>
__device__ __forceinline__ void store_patch(const Patch<kDtype>& patch, const Matrix& shape,
                                            const ActivationOutput& output, const BlockPlace& at) {
  const Corner corner(shape, at);
  const int64_t count = shape.columns - corner.column;
  const bool has_vectors = count >= kOctet && (output.width | output.first_column) % kOctet == 0;
  int64_t offset = (corner.row * output.width) + output.first_column + corner.column;
#pragma unroll
  for (int i = 0; i < kOctet; ++i, offset += output.width) {
    if (i < corner.rows) {
      if (has_vectors) {
        patch.rows[i].store(output.values, offset);
      } else {
        patch.rows[i].scatter(output.values, offset, count);
      }
    }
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
  write_rows<kScaling.format, false>(output.target(shape.rows), patch, at, shared);
}

// Last block first: the kernel before has left the end of its matrix in the L2 cache. Each of
// backward's turns works its addresses out anew, since keeping them would take registers that there
// are not.
__device__ __forceinline__ BlockPlace own_block(unsigned blocks_across) {
  return BlockPlace::at(anew(gridDim.x - 1 - blockIdx.x), blocks_across);
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kCastThreads, kActivationBlocksPerSm<kDtype>)
    activation_kernel(const TORCHFP8_GRID_CONSTANT ActivationJob job, unsigned blocks_across) {
  TORCHFP8_SHARED(CastShared, shared);
  const Matrix& shape = job.gate.x;
  const BlockPlace at = own_block(blocks_across);
  Patch<kDtype> patch = load_rows<kDtype>(job.gate.x, Corner(shape, at));
  const Patch<kDtype> up = load_rows<kDtype>(job.up.x, Corner(shape, at));
  save_patch(patch, shape, job.outputs[kOfGate], at, shared);
  save_patch(up, shape, job.outputs[kOfUp], at, shared);
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    patch.rows[i] =
        Activated<kDtype>(job.activation, Floats::of(patch.rows[i]), Floats::of(up.rows[i]))
            .hidden();
  }
  write_result(patch, shape, job.outputs[kHidden], at, shared);
}

__device__ __forceinline__ void prefetch_patch(const Matrix& x, const Corner& corner) {
  // Four lanes share 64 bytes of a row, and each asks for two of the rows.
  const int first = patch_across() % 4 * 2;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (x.data != nullptr && first + i < corner.rows) {
      prefetch_global(address_of(x, corner.row + first + i, corner.column));
    }
  }
}

__device__ __forceinline__ uint2 load_row_codes(const ActivationInput& input, const Corner& corner,
                                                int i) {
  uint2 codes = input.exists() ? uint2{0, 0} : uint2{kCodesOfOne, kCodesOfOne};
  if (input.exists() && i < corner.rows) {
    codes = load_codes(codes_of(input, corner.row + i, corner.column));
  }
  return codes;
}

// The scales of a patch's eight rows, which lie within the padding. Sixteen threads read the same
// ones, through the L1 cache: that is no bulk traffic.
__device__ __forceinline__ Floats load_scales(const ActivationInput& input, const Corner& corner) {
  struct alignas(16) Aligned : Floats {};
  if (input.scale == nullptr || corner.rows <= 0) {
    return Floats::of(ones<Dtype::kFloat32>());
  }
  const Aligned scales =
      *reinterpret_cast<const Aligned*>(scale_of(input, corner.row, corner.column));
  return scales;
}

// Calls `work(i, activated)` for each of the patch's rows. A row of `codes` has gate's in its first
// two words and up's in the next two. Inputs in high precision would not fit, and are read anew.
template <Dtype kDtype, class Work>
__device__ __forceinline__ void for_each_row(const ActivationJob& job, const Corner& corner,
                                             const Patch<kDtype>& codes, const Work& work) {
  const Floats gate_scales = load_scales(job.gate, corner);
  const Floats up_scales = load_scales(job.up, corner);
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    Floats gate;
    Floats up;
    if (job.gate.scale != nullptr) {
      const Octet<kDtype>& row = codes.rows[i];
      gate = Floats::decoded({row.words[0], row.words[1]}, gate_scales.at[i]);
      up = Floats::decoded({row.words[2], row.words[3]}, up_scales.at[i]);
    } else {
      gate = Floats::of(load_row<kDtype>(job.gate.x, corner, i));
      up = Floats::of(load_row<kDtype>(job.up.x, corner, i));
    }
    work(i, Activated<kDtype>(job.activation, gate, up));
  }
}

// The hidden activation comes first, while the gradient is on its way to the L2 cache. `spare`
// holds the inputs' codes, and then up's gradient.
template <Dtype kDtype>
__global__ void __launch_bounds__(kCastThreads, kActivationBlocksPerSm<kDtype>)
    activation_backward_kernel(const TORCHFP8_GRID_CONSTANT ActivationJob job,
                               unsigned blocks_across) {
  TORCHFP8_SHARED(CastShared, shared);
  const Corner first(job.gate.x, own_block(blocks_across));
  Patch<kDtype> spare{};
  if (job.gate.scale != nullptr) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const uint2 gate = load_row_codes(job.gate, first, i);
      const uint2 up = load_row_codes(job.up, first, i);
      spare.rows[i] = {{gate.x, gate.y, up.x, up.y}};
    }
  } else {
    prefetch_patch(job.gate.x, first);
    prefetch_patch(job.up.x, first);
  }
  prefetch_patch(job.grad, first);
#pragma unroll 1
  for (int turn = job.outputs[kHidden].is_written() ? 0 : 1; turn < kActivationResults; ++turn) {
    const int result = turn == 0 ? kHidden : turn - 1;
    const Corner corner(job.gate.x, own_block(blocks_across));
    Patch<kDtype> patch;
    if (result == kHidden) {
      for_each_row(job, corner, spare,
                   [&](int i, const auto& activated) { patch.rows[i] = activated.hidden(); });
    } else if (result == kOfGate) {
      patch = load_rows<kDtype>(job.grad, corner);
      for_each_row(job, corner, spare, [&](int i, const auto& activated) {
        spare.rows[i] = activated.grad_up(patch.rows[i]);
        patch.rows[i] = activated.grad_gate(patch.rows[i]);
      });
    } else {
      patch = spare;
    }
    write_result(patch, job.gate.x, job.outputs[result], own_block(blocks_across), shared);
    __syncthreads();
  }
}

}  // namespace

void CudaKernels::activate(const ActivationJob& job) const {
  const Matrix& shape = job.gate.x;
  for (const ActivationOutput& output : job.outputs) {
    clear_line_amaxes(output.target(shape.rows), stream_);
  }
  const int64_t across = ceil_div(shape.columns, kBlock);
  with_dtype(shape.dtype, [&]<Dtype kDtype>() {
    launch(job.is_backward() ? activation_backward_kernel<kDtype> : activation_kernel<kDtype>,
           across * ceil_div(shape.rows, kBlock), kCastThreads, stream_, job,
           static_cast<unsigned>(across));
  });
}

}  // namespace torchfp8::cuda
