// Turns rows of logits into their cross-entropy and its gradient, in place. A thread block owns a
// row, and each of its 1024 threads every 1024th octet, four of them in flight at a time.
//
// The first pass keeps a running maximum and sum, so it is the only one that the loss needs. The
// second writes the gradient. It runs from the row's end, which is what the L2 cache still holds.
// A thread overwrites only what it has read itself, and nobody reads that again.
//
// Traffic per element: two reads and one write; one read without a gradient; and for an ignored
// row, only the write.
#include "cuda/kernels.h"
#include "cuda/primitives.cuh"

namespace torchfp8::cuda {
namespace {

constexpr int kLossWarps = kWarp;  // So one warp reduces what all of them found.
constexpr int kLossThreads = kLossWarps * kWarp;
constexpr int kInFlight = 4;
constexpr int kSweep = kLossThreads * kOctet;  // The columns of one octet from each thread.
constexpr int kBatch = kSweep * kInFlight;

struct LossShared {
  ExponentialSum others[kLossWarps];
  Logit label;
  float sums[kLossWarps];
  BlockMax<kLossThreads> amax;
};

// Half the instructions of expf. Its error grows with |x|, where the result no longer matters.
__device__ __forceinline__ float exponential(float x) { return exp2f(x * 1.44269504F); }

// The whole warp calls this together.
__device__ __forceinline__ ExponentialSum warp_merge(ExponentialSum own) {
  float top = own.top;
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, distance));
  }
  return {.top = top, .sum = warp_sum(own.sum * exponential(own.top - top))};
}

// One thread's share of a row. Columns fit an int, since a GEMM's sides do.
template <Dtype kDtype, bool kCapped>
struct LogitRow {
  void* data;
  int classes;
  int label;
  Softcap softcap;

  // Calls `work(column, octet)` for each of this thread's octets in the batch that starts there.
  template <class Work>
  __device__ __forceinline__ void for_batch(int start, const Work& work) const {
    const int first = start + (static_cast<int>(threadIdx.x) * kOctet);
    Octet<kDtype> octets[kInFlight]{};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + (i * kSweep) < classes) {
        octets[i] = Octet<kDtype>::load(data, first + (i * kSweep));
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + (i * kSweep) < classes) {
        work(first + (i * kSweep), octets[i]);
      }
    }
  }

  // Whether the octet holds the label or the row's end: at most two of a row do.
  __device__ __forceinline__ bool is_special(int column) const {
    return column == (label & -kOctet) || column + kOctet > classes;
  }

  __device__ __forceinline__ Logit logit(float stored) const {
    return kCapped ? softcap(stored) : Logit{.value = stored, .slope = 1};
  }

  __device__ __forceinline__ ExponentialSum sum_others(Logit& of_label) const {
    ExponentialSum others = ExponentialSum::empty();
#pragma unroll 1
    for (int start = 0; start < classes; start += kBatch) {
      for_batch(start, [&](int column, const Octet<kDtype>& octet) {
        Logit logits[kOctet];
#pragma unroll
        for (int i = 0; i < kOctet; ++i) {
          logits[i] = logit(octet[i]);
        }
        if (is_special(column)) {
#pragma unroll
          for (int i = 0; i < kOctet; ++i) {
            if (column + i == label) {
              of_label = logits[i];
            }
            logits[i] = column + i == label || column + i >= classes ? absent_logit() : logits[i];
          }
        }
        float top = others.top;
#pragma unroll
        for (const Logit& each : logits) {
          top = fmaxf(top, each.value);
        }
        others = {.top = top, .sum = others.sum * exponential(others.top - top)};
#pragma unroll
        for (const Logit& each : logits) {
          others.sum += exponential(each.value - top);
        }
      });
    }
    return others;
  }

  // Writes `at_label` in the label's place, and adds what it wrote to `sum` and `amax`.
  __device__ __forceinline__ void write_gradient(float top, float multiplier, float at_label,
                                                 float& sum, uint32_t& amax) const {
#pragma unroll 1
    for (int start = (classes - 1) / kBatch * kBatch; start >= 0; start -= kBatch) {
      for_batch(start, [&](int column, const Octet<kDtype>& octet) {
        float values[kOctet];
#pragma unroll
        for (int i = 0; i < kOctet; ++i) {
          const Logit each = logit(octet[i]);
          values[i] = exponential(each.value - top) * each.slope * multiplier;
        }
        if (is_special(column)) {
#pragma unroll
          for (int i = 0; i < kOctet; ++i) {
            values[i] = column + i >= classes ? 0.0F : values[i];
            values[i] = column + i == label ? at_label : values[i];
          }
        }
#pragma unroll
        for (const float value : values) {
          sum += value;
        }
        const auto gradient = Octet<kDtype>::from(values);
        amax = larger(amax, gradient.amax());
        gradient.store(data, column);
      });
    }
  }
};

template <Dtype kDtype>
__device__ __forceinline__ void fill_row(const CrossEntropyJob& job, int64_t row, float value) {
  if (threadIdx.x == 0) {
    job.losses[row] = value;
    if (job.label_gradients != nullptr) {
      job.label_gradients[row] = job.sums[row] = job.amaxes[row] = value;
    }
  }
  if (job.gain > 0) {
    const float values[kOctet]{value, value, value, value, value, value, value, value};
    const auto octet = Octet<kDtype>::from(values);
    for (int64_t column = int64_t{threadIdx.x} * kOctet; column < job.classes; column += kSweep) {
      octet.store(job.logits, (row * job.row_stride) + column);
    }
  }
}

template <Dtype kDtype, bool kCapped>
__global__ void __launch_bounds__(kLossThreads)
    cross_entropy_kernel(const TORCHFP8_GRID_CONSTANT CrossEntropyJob job) {
  TORCHFP8_SHARED(LossShared, shared);
  const int64_t row = blockIdx.x;
  const unsigned warp = threadIdx.x / kWarp;
  const unsigned lane = threadIdx.x % kWarp;
  const int64_t label = job.labels[row];
  if (!job.counts(label)) {
    fill_row<kDtype>(job, row, job.filler(label));
    return;
  }
  const LogitRow<kDtype, kCapped> logits{
      .data = static_cast<char*>(job.logits) + (row * job.row_stride * element_bytes(kDtype)),
      .classes = static_cast<int>(job.classes),
      .label = static_cast<int>(label),
      .softcap = kCapped ? Softcap::of_row(job, row) : Softcap{}};

  const ExponentialSum of_warp = warp_merge(logits.sum_others(shared.label));
  if (lane == 0) {
    shared.others[warp] = of_warp;
  }
  __syncthreads();
  const ExponentialSum others = warp_merge(shared.others[lane]);
  const RowLoss result = row_loss(others, shared.label, job.gain);
  if (threadIdx.x == 0) {
    job.losses[row] = result.loss;
  }
  if (job.gain <= 0) {
    return;
  }

  const bool label_apart = job.label_gradients != nullptr;
  float sum = 0;
  uint32_t amax = 0;
  logits.write_gradient(others.top, result.multiplier, label_apart ? 0.0F : result.label_gradient,
                        sum, amax);
  if (!label_apart) {
    return;
  }
  shared.amax.put(amax);
  sum = warp_sum(sum);
  if (lane == 0) {
    shared.sums[warp] = sum;
  }
  __syncthreads();
  if (warp == 0) {
    sum = warp_sum(shared.sums[lane]);
  }
  if (threadIdx.x == 0) {
    job.label_gradients[row] = result.label_gradient;
    job.sums[row] = sum;
    job.amaxes[row] = from_bits(shared.amax.get());
  }
}

}  // namespace

void CudaKernels::cross_entropy(const CrossEntropyJob& job) const {
  with_dtype(job.dtype, [&]<Dtype kDtype>() {
    launch(
        job.softcap > 0 ? cross_entropy_kernel<kDtype, true> : cross_entropy_kernel<kDtype, false>,
        job.rows, kLossThreads, stream_, job);
  });
}

}  // namespace torchfp8::cuda
