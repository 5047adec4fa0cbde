// Turns rows of logits into their cross-entropy and its gradient, in place. A thread block owns a
// row, and each of its 512 threads every 512th octet, 64 bytes of them in flight at a time. Two
// blocks share an SM, so one loads while the other waits at its barrier or ends.
//
// The first pass keeps a running maximum and sum, so it is the only one that the loss needs. The
// second writes the gradient. It runs from the row's end, which is what the L2 cache still holds.
// A long row's start waits in shared memory, since two such rows an SM would overflow that cache.
// A thread overwrites only what it has read itself, and nobody reads that again.
//
// Traffic per element: two reads and one write, or one read of what waits there; one read
// without a gradient; and for an ignored row, only the write.
#include "cuda/kernels.h"
#include "cuda/primitives.cuh"

namespace torchfp8::cuda {
namespace {

constexpr int kLossWarps = 16;
constexpr int kLossThreads = kLossWarps * kWarp;
constexpr int kLossBlocksPerSm = 2;
constexpr int kSweep = kLossThreads * kOctet;  // The columns of one octet from each thread.
constexpr int kMostKeptBatches = 3;            // What two blocks have room for on an H100.
// What a row may leave to the L2 cache. An H100's 264 blocks then fill 33 of its 50 MiB.
constexpr int64_t kCachedBytes = int64_t{128} << 10U;

// The octets that a block has in flight, of which a thread has `kInFlight`.
template <Dtype kDtype>
struct Batch {
  static constexpr int kInFlight = 64 / sizeof(Octet<kDtype>);
  static constexpr int kColumns = kSweep * kInFlight;
  SharedOctets<kDtype, kLossThreads> sweeps[kInFlight];
};

template <Dtype kDtype>
struct LossShared {
  ExponentialSum others[kLossWarps];
  Logit label;
  float sums[kLossWarps];
  BlockMax<kLossThreads> amax;
  Batch<kDtype> kept[kMostKeptBatches];  // Only the first `kept_batches` exist.

  static constexpr size_t bytes(int kept_batches) {
    return sizeof(LossShared) - ((kMostKeptBatches - kept_batches) * sizeof(Batch<kDtype>));
  }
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
  static constexpr int kInFlight = Batch<kDtype>::kInFlight;
  static constexpr int kBatch = Batch<kDtype>::kColumns;

  void* data;
  int classes;
  int label;
  Softcap softcap;
  Batch<kDtype>* kept;
  int kept_batches;

  // Calls `work(column, octet)` for each of this thread's octets in a batch.
  template <bool kIsFirstPass, class Work>
  __device__ __forceinline__ void for_batch(int batch, const Work& work) const {
    const int first = (batch * kBatch) + (static_cast<int>(threadIdx.x) * kOctet);
    const bool is_kept = batch < kept_batches;
    Octet<kDtype> octets[kInFlight]{};
    if (!kIsFirstPass && is_kept) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        octets[i] = kept[batch].sweeps[i].get();
      }
    } else {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + (i * kSweep) < classes) {
          octets[i] = Octet<kDtype>::load(data, first + (i * kSweep));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (kIsFirstPass && is_kept) {
        kept[batch].sweeps[i].put(octets[i]);
      }
      if (first + (i * kSweep) < classes) {
        work(first + (i * kSweep), octets[i]);
      }
    }
  }

  __device__ __forceinline__ int last_batch() const { return (classes - 1) / kBatch; }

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
    for (int batch = 0; batch <= last_batch(); ++batch) {
      for_batch</*kIsFirstPass=*/true>(batch, [&](int column, const Octet<kDtype>& octet) {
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
    for (int batch = last_batch(); batch >= 0; --batch) {
      for_batch</*kIsFirstPass=*/false>(batch, [&](int column, const Octet<kDtype>& octet) {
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
__global__ void __launch_bounds__(kLossThreads, kLossBlocksPerSm)
    cross_entropy_kernel(const TORCHFP8_GRID_CONSTANT CrossEntropyJob job, int kept_batches) {
  TORCHFP8_DYNAMIC_SHARED(LossShared<kDtype>, shared);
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
      .softcap = kCapped ? Softcap::of_row(job, row) : Softcap{},
      .kept = shared.kept,
      .kept_batches = kept_batches};

  const ExponentialSum of_warp = warp_merge(logits.sum_others(shared.label));
  if (lane == 0) {
    shared.others[warp] = of_warp;
  }
  __syncthreads();
  const ExponentialSum others =
      warp_merge(lane < kLossWarps ? shared.others[lane] : ExponentialSum::empty());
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
    sum = warp_sum(lane < kLossWarps ? shared.sums[lane] : 0.0F);
  }
  if (threadIdx.x == 0) {
    job.label_gradients[row] = result.label_gradient;
    job.sums[row] = sum;
    job.amaxes[row] = from_bits(shared.amax.get());
  }
}

// As few as the L2 cache needs, since shared memory comes out of the L1 cache.
template <Dtype kDtype>
int batches_to_keep(const CrossEntropyJob& job) {
  constexpr size_t kSystemBytes = 1024;  // What each block takes of an SM besides.
  const int64_t excess = (job.classes * element_bytes(kDtype)) - kCachedBytes;
  if (job.gain <= 0 || excess <= 0) {
    return 0;
  }
  const size_t room = (shared_limit() / kLossBlocksPerSm) - kSystemBytes;
  auto batches =
      static_cast<int>(smaller<int64_t>(kMostKeptBatches, ceil_div(excess, sizeof(Batch<kDtype>))));
  while (batches > 0 && LossShared<kDtype>::bytes(batches) > room) {
    --batches;
  }
  return batches;
}

}  // namespace

void CudaKernels::cross_entropy(const CrossEntropyJob& job) const {
  with_dtype(job.dtype, [&]<Dtype kDtype>() {
    const int kept_batches = batches_to_keep<kDtype>(job);
    launch_with_shared(
        job.softcap > 0 ? cross_entropy_kernel<kDtype, true> : cross_entropy_kernel<kDtype, false>,
        job.rows, kLossThreads, LossShared<kDtype>::bytes(kept_batches), stream_, job,
        kept_batches);
  });
}

}  // namespace torchfp8::cuda
