// The gate between experts' GEMMs, written straight to each group's casts. A thread block owns
// 128x128 elements of the result within one group, and a thread a patch of 8x8, which it computes
// a few rows at a time. Casts whose tiles span an axis run it twice, first only to measure.
//
// Traffic per hidden element, in bf16: forward reads 4 bytes and writes 1 for each orientation.
// Backward reads 4 and writes 2 for each. Where gate and up are halves, two blocks read the same
// inputs, the second from the L2 cache. What backward reads is cast by a launch of its own.
#include "cuda/activation.cuh"
#include "cuda/grouped_block.cuh"
#include "cuda/kernels.h"

namespace torchfp8::cuda {
namespace {

// Computes the calling thread's patch, in one direction and for one layout of gate and up.
template <Dtype kDtype, bool kBackward, bool kInterleaved>
class PatchGate {
 public:
  __device__ __forceinline__ PatchGate(const GateJob& job, const GroupedBlock& block)
      : job_(job), block_(block), corner_(block, job.result.x.columns) {
    const int64_t width = job.hidden_width();
    if constexpr (kInterleaved) {
      constexpr int kPair = 2 * kOctet;
      hidden_column_ = kBackward ? corner_.column / kPair * kOctet : corner_.column;
      columns_[0] = kBackward ? corner_.column : 2 * corner_.column;
      columns_[1] = columns_[0] + kOctet;
      is_second_ = corner_.column % kPair != 0;
    } else {
      is_second_ = corner_.column >= width;
      hidden_column_ = is_second_ ? corner_.column - width : corner_.column;
      columns_[0] = hidden_column_;
      columns_[1] = hidden_column_ + width;
    }
  }

  __device__ __forceinline__ void compute(Patch<kDtype>& patch) const {
#pragma unroll 1
    for (int first = 0; first < kOctet; first += kRowsAtOnce) {
      Inputs inputs[kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
        inputs[i] = load(row_of(first + i));
      }
      // Registers have no run-time index, so each turn moves the earlier rows down.
      constexpr int kEarlier = kOctet - kRowsAtOnce;
#pragma unroll
      for (int i = 0; i < kEarlier; ++i) {
        patch.rows[i] = patch.rows[i + kRowsAtOnce];
      }
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
        patch.rows[kEarlier + i] = corner_.kept(first + i, result_of(inputs[i], first + i));
      }
    }
  }

 private:
  // In bf16, four rows of two blocks are 64 KiB in flight for each SM. Backward does more with
  // each, and four would spill.
  static constexpr int kRowsAtOnce = kBackward ? 2 : 4;
  // Eight interleaved gradients belong to one octet of the input.
  static constexpr int kOctetsRead = kBackward && kInterleaved ? 1 : 2;

  // Forward leaves the codes and the gradient unused, and backward the values.
  struct Inputs {
    Octet<kDtype> values[2];
    uint2 codes[2];
    float scales[2];
    Octet<kDtype> grad;
    float weight;
  };

  __device__ __forceinline__ int64_t row_of(int i) const {
    return block_.group.first_row + corner_.readable_row(i);
  }

  __device__ __forceinline__ Inputs load(int64_t row) const {
    const int64_t width = job_.hidden_width();
    Inputs inputs{};
#pragma unroll
    for (int k = 0; k < kOctetsRead; ++k) {
      if constexpr (kBackward) {
        constexpr Scaling kScaling = kSavedScaling;
        const Quantized saved{job_.saved.data, job_.saved.scale, kScaling, job_.saved.extent};
        const uint8_t* codes = saved.data + (2 * width * row) + columns_[k];
        inputs.codes[k] = load_global(reinterpret_cast<const uint2*>(codes));
        inputs.scales[k] = saved.scale_at(row, columns_[k]);
      } else {
        inputs.values[k] = Octet<kDtype>::load(job_.gate_up, (2 * width * row) + columns_[k]);
      }
    }
    if constexpr (kBackward) {
      inputs.grad = Octet<kDtype>::load(job_.grad, (width * row) + hidden_column_);
    }
    inputs.weight = job_.row_weights == nullptr ? 1.0F : job_.row_weights[row];
    return inputs;
  }

  __device__ __forceinline__ Octet<kDtype> result_of(const Inputs& inputs, int i) const {
    float x[2 * kOctet];
#pragma unroll
    for (int k = 0; k < kOctetsRead; ++k) {
      const Floats read = kBackward ? Floats::decoded(inputs.codes[k], inputs.scales[k])
                                    : Floats::of(inputs.values[k]);
#pragma unroll
      for (int j = 0; j < kOctet; ++j) {
        x[(k * kOctet) + j] = read.at[j];
      }
    }
    if (job_.bias != nullptr) {
      add_bias(x);
    }
    float result[kOctet];
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kOctetsRead * kOctet / 2; ++j) {
      const int even = 2 * j;
      const Gate::Point point = kInterleaved ? job_.gate.at<FastMath>(x[even], x[even + 1])
                                             : job_.gate.at<FastMath>(x[j], x[j + kOctet]);
      if constexpr (!kBackward) {
        result[j] = inputs.weight * point.hidden;
      } else if constexpr (kInterleaved) {
        const float grad = is_second_ ? inputs.grad[j + (kOctet / 2)] : inputs.grad[j];
        result[even] = inputs.weight * grad * point.by_gate;
        result[even + 1] = inputs.weight * grad * point.by_up;
        sum += grad * point.hidden;
      } else {
        result[j] = inputs.weight * inputs.grad[j] * (is_second_ ? point.by_up : point.by_gate);
        sum += inputs.grad[j] * point.hidden;
      }
    }
    if (kBackward && job_.row_sums != nullptr) {
      add_row_sum(sum, i);
    }
    return Octet<kDtype>::from(result);
  }

  // From the L1 cache for each row, since to hold it would spill.
  __device__ __forceinline__ void add_bias(float (&x)[2 * kOctet]) const {
    const int64_t first = 2 * job_.hidden_width() * block_.group.index;
#pragma unroll
    for (int k = 0; k < kOctetsRead; ++k) {
      const auto bias = Octet<kDtype>::load(job_.bias, first + columns_[k]);
#pragma unroll
      for (int j = 0; j < kOctet; ++j) {
        x[(k * kOctet) + j] += bias[j];
      }
    }
  }

  // Half a warp holds a row of the block. Of two halves, only the gate's counts the hidden values.
  __device__ __forceinline__ void add_row_sum(float own, int i) const {
    float sum = i < corner_.rows && (kInterleaved || !is_second_) ? own : 0.0F;
#pragma unroll
    for (int distance = kPatches / 2; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    if (patch_across() == 0 && i < corner_.rows) {
      job_.row_sums[(block_.at.across * job_.result.x.rows) + row_of(i)] = sum;
    }
  }

  const GateJob& job_;
  const GroupedBlock& block_;
  PatchCorner corner_;
  int64_t columns_[2];  // Of the input's octets.
  int64_t hidden_column_;
  // In backward, whether it writes up's gradient; if interleaved, the hidden octet's second half.
  bool is_second_;
};

template <Dtype kDtype, bool kBackward>
__device__ __forceinline__ void compute_patch(const GateJob& job, const GroupedBlock& block,
                                              Patch<kDtype>& patch) {
  if (job.gate.is_interleaved) {
    PatchGate<kDtype, kBackward, true>(job, block).compute(patch);
  } else {
    PatchGate<kDtype, kBackward, false>(job, block).compute(patch);
  }
}

template <Dtype kDtype>
__device__ __forceinline__ void store_values(const GateJob& job, const GroupedBlock& block,
                                             const Patch<kDtype>& patch) {
  const int64_t width = job.result.x.columns;
  const PatchCorner corner(block, width);
  const int64_t offset = ((int64_t{block.group.first_row} + corner.row) * width) + corner.column;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    if (i < corner.rows) {
      patch.rows[i].store(job.values, offset + (i * width));
    }
  }
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kCastThreads, kDtype == Dtype::kFloat32 ? 1 : 2)
    gate_kernel(const TORCHFP8_GRID_CONSTANT GateJob job, unsigned blocks_across) {
  TORCHFP8_SHARED(GroupedShared, shared);
  const GroupedBlock block(job.result, blocks_across);
  if (!block.exists()) {
    return;
  }
  Patch<kDtype> patch{};
  if (block.group.rows > 0 && job.is_backward) {
    compute_patch<kDtype, true>(job, block, patch);
  } else if (block.group.rows > 0) {
    compute_patch<kDtype, false>(job, block, patch);
  }
  if (job.values != nullptr) {
    store_values(job, block, patch);
  }
  if (job.result.rows.wanted() || job.result.columns.wanted() || job.column_sums != nullptr) {
    block.cast(patch, job.result, job.column_sums_of(block.group), shared);
  }
}

}  // namespace

void CudaKernels::gate(const GateJob& job) const {
  const int64_t across = ceil_div(job.result.x.columns, kBlock);
  with_dtype(job.result.x.dtype, [&]<Dtype kDtype>() {
    launch(gate_kernel<kDtype>, across * job.result.bands(), kCastThreads, stream_, job,
           static_cast<unsigned>(across));
  });
}

}  // namespace torchfp8::cuda
