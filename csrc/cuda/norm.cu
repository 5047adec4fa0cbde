// LayerNorm and RMSNorm. A team of whole warps holds one row in registers, and walks down the rows.
// In forward a thread has four strips of eight columns, which share the cost of the team's sums. In
// backward it has one, beside that strip's weight gradient. Narrow rows put several teams in a
// block. Later rows are prefetched, since no load is in flight while a team waits for its sums.
// Traffic per element: forward reads one value and writes one; backward reads two and writes one.
// A residual is one more to read, either way. A norm that only measures writes none.
#include "cuda/affine.cuh"
#include "cuda/kernels.h"
#include "cuda/producer.cuh"

namespace torchfp8::cuda {
namespace {

constexpr int kStrips = 4;
constexpr int kForwardThreads = kWidestNorm / kOctet / kStrips;
constexpr int kMostThreads = kWidestNorm / kOctet;
constexpr int kUsualBackwardThreads = 512;
// Every team writes a row of parameter gradients, so backward uses just enough to fill a GPU.
constexpr int kBackwardBlocks = 256;

struct Teams {
  int size;  // In threads.
  int per_block;

  Teams(const Matrix& x, int strips, int usual_threads)
      : size(round_up(ceil_div(static_cast<int>(x.columns), kOctet * strips), kWarp)),
        per_block(larger(1, usual_threads / size)) {}

  int threads() const { return size * per_block; }
  int64_t blocks(const Matrix& x, int at_most) const {
    return smaller<int64_t>(at_most, ceil_div(x.rows, per_block));
  }
};

struct NormShared {
  // [turn][sum][warp]. The turns alternate, so that one barrier for each is enough.
  float sums[2][2][kMostThreads / kWarp];
  uint32_t amax[kMostThreads / kWarp];
};

// A block of 1,024 threads has too few registers for the bias gradient as well.
struct BackwardShared : NormShared {
  float grad_bias[kOctet][kMostThreads];
};

// A thread's place in its team.
struct Member {
  int team;
  int first_warp;
  int warps;
  int turn = 0;

  __device__ __forceinline__ explicit Member(const Teams& teams)
      : team(static_cast<int>(threadIdx.x) / teams.size),
        first_warp(team * teams.size / kWarp),
        warps(teams.size / kWarp) {}

  __device__ __forceinline__ int column() const {
    return (static_cast<int>(threadIdx.x) - (first_warp * kWarp)) * kOctet;
  }

  // Replaces each value by its sum over the team. The whole block calls this together.
  template <int kCount>
  __device__ __forceinline__ void sum(float (&values)[kCount], NormShared& shared) {
    const int lane = static_cast<int>(threadIdx.x) % kWarp;
    turn ^= 1;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float of_warp = warp_sum(values[i]);
      if (lane == 0) {
        shared.sums[turn][i][threadIdx.x / kWarp] = of_warp;
      }
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = warp_sum(lane < warps ? shared.sums[turn][i][first_warp + lane] : 0.0F);
    }
  }

  __device__ __forceinline__ float sum(float value, NormShared& shared) {
    float values[] = {value};
    sum(values, shared);
    return values[0];
  }
};

template <Dtype kDtype>
__device__ __forceinline__ void add(float (&values)[kOctet], const Octet<kDtype>& other) {
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    values[i] += other[i];
  }
}

// A thread's strips, a team's width apart, so that each access of a warp is contiguous.
struct Columns {
  unsigned first;
  unsigned step;
  unsigned width;

  __device__ __forceinline__ unsigned operator[](int strip) const { return first + (strip * step); }
  __device__ __forceinline__ bool has(int strip) const { return (*this)[strip] < width; }

  // Calls `work(strip)` for each that exists.
  template <class Work>
  __device__ __forceinline__ void for_each(const Work& work) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if (has(strip)) {
        work(strip);
      }
    }
  }
};

// Takes the mean from `x`, which has zeros past the last column. The variance is taken about that
// mean, in a second sum: E[x^2] - E[x]^2 would cancel.
__device__ __forceinline__ RowStatistics center(float (&x)[kStrips][kOctet], const NormJob& job,
                                                const Columns& columns, Member& member,
                                                NormShared& shared) {
  const auto width = static_cast<float>(columns.width);
  float mean = 0;
  if (job.centered) {
#pragma unroll
    for (const auto& values : x) {
      mean += ((values[0] + values[1]) + (values[2] + values[3])) +
              ((values[4] + values[5]) + (values[6] + values[7]));
    }
    mean = member.sum(mean, shared) / width;
#pragma unroll
    for (auto& values : x) {
#pragma unroll
      for (float& value : values) {
        value -= mean;
      }
    }
  }
  float squares = 0;
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    float sum = 0;
#pragma unroll
    for (const float value : x[strip]) {
      sum += value * value;
    }
    squares += columns.has(strip) ? sum : 0.0F;
  }
  return {mean, rsqrtf((member.sum(squares, shared) / width) + job.epsilon)};
}

// The grid's 512 blocks pass through an H100's 132 SMs in two nearly full waves.
template <Dtype kDtype>
__global__ void __launch_bounds__(kForwardThreads, 2)
    norm_kernel(const NormJob job, const Teams teams) {
  TORCHFP8_SHARED(NormShared, shared);
  Member member(teams);
  const Columns columns{static_cast<unsigned>(member.column()),
                        static_cast<unsigned>(teams.size) * kOctet,
                        static_cast<unsigned>(job.x.columns)};
  constexpr int64_t kBytes = element_bytes(kDtype);
  const int stride = static_cast<int>(gridDim.x) * teams.per_block;
  const int64_t stride_bytes = stride * kBytes * columns.width;
  int64_t row = (static_cast<int>(blockIdx.x) * teams.per_block) + member.team;
  int64_t start = row * kBytes * columns.width;
  Reporter<kDtype> reporters[kStrips];
  // A team past the last row stays for the barriers.
  for (; row - member.team < job.x.rows; row += stride, start += stride_bytes) {
    Octet<kDtype> x[kStrips] = {};
    if (row < job.x.rows) {
      const char* source = static_cast<const char*>(job.x.data) + start;
      columns.for_each([&](int strip) { x[strip] = Octet<kDtype>::load(source, columns[strip]); });
      const auto prefetch = [&](const char* first) {
        columns.for_each([&](int strip) { prefetch_global(first + (columns[strip] * kBytes)); });
      };
      if (row + stride < job.x.rows) {
        prefetch(source + stride_bytes);
      }
      if (job.residual != nullptr) {
        prefetch(static_cast<const char*>(job.residual) + start);
      }
    }
    float values[kStrips][kOctet];
#pragma unroll
    for (int i = 0; i < kStrips * kOctet; ++i) {
      values[i / kOctet][i % kOctet] = x[i / kOctet][i % kOctet];
    }
    const RowStatistics statistics = center(values, job, columns, member, shared);
    if (row >= job.x.rows) {
      continue;
    }
    uint32_t of_row = 0;
    columns.for_each([&](int strip) {
      // There are no registers to keep the parameters in, so each row reads them from the cache.
      ColumnsAffine(job.affine, columns[strip]).apply(values[strip], statistics.inverse_deviation);
      if (job.residual != nullptr) {
        add(values[strip],
            Octet<kDtype>::load(static_cast<const char*>(job.residual) + start, columns[strip]));
      }
      const Octet<kDtype> y = Octet<kDtype>::from(values[strip]);
      if (job.y != nullptr) {
        y.store(static_cast<char*>(job.y) + start, columns[strip]);
      }
      reporters[strip].of_columns.raise_to(y);
      of_row = larger(of_row, y.amax());
    });
    if (job.report.lines != nullptr) {
      report_row(job.report.lines, row, of_row);
    }
    if (columns.first == 0) {
      job.statistics[row] = statistics;
    }
  }

  uint32_t amax = 0;
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    const Strip<kDtype> place{job.x.rows, columns.width, columns[strip]};
    amax = larger(amax, reporters[strip].finish(job.report, place));
  }
  const uint32_t of_warp = warp_max(amax);
  if (threadIdx.x % kWarp == 0) {
    shared.amax[threadIdx.x / kWarp] = of_warp;
  }
  __syncthreads();
  const unsigned lane = threadIdx.x % kWarp;
  report_block(job.report, warp_max(lane < blockDim.x / kWarp ? shared.amax[lane] : 0));
}

// With n the normalized row and g = grad_y * weight:
// grad_x = (g - mean(g) - n * mean(g * n)) / deviation, and RMSNorm has no mean(g).
template <Dtype kDtype>
__global__ void __launch_bounds__(kMostThreads)
    norm_backward_kernel(const NormBackwardJob job, const Teams teams) {
  TORCHFP8_SHARED(BackwardShared, shared);
  Member member(teams);
  const Strip<kDtype> strip{job.x.rows, job.x.columns, member.column()};
  float weight[kOctet] = {};
  if (strip.column < strip.width) {
    load_parameter(job.weight, strip.column, 1.0F, weight);
  }
  float grad_weight[kOctet] = {};
#pragma unroll
  for (auto& of_threads : shared.grad_bias) {
    of_threads[threadIdx.x] = 0;
  }

  const int share = (static_cast<int>(blockIdx.x) * teams.per_block) + member.team;
  const int stride = static_cast<int>(gridDim.x) * teams.per_block;
  const float per_column = 1.0F / static_cast<float>(static_cast<int>(strip.width));
  for (int64_t row = share; row - member.team < strip.rows; row += stride) {
    const Octet<kDtype> x = strip.load(job.x.data, row);
    const Octet<kDtype> grad = strip.load(job.grad_y, row);
    strip.prefetch(job.x.data, row + stride);
    strip.prefetch(job.grad_y, row + stride);
    if (job.grad_residual != nullptr) {
      strip.prefetch(job.grad_residual, row);
    }
    const RowStatistics statistics = row < strip.rows ? job.statistics[row] : RowStatistics{0, 0};
    float normalized[kOctet];
    float values[kOctet];
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      normalized[i] = statistics.normalize(x[i]);
      values[i] = grad[i] * weight[i];
      sums[0] += values[i];
      sums[1] += values[i] * normalized[i];
      grad_weight[i] += grad[i] * normalized[i];
      if (job.grad_bias_shares != nullptr) {
        shared.grad_bias[i][threadIdx.x] += grad[i];
      }
    }
    member.sum(sums, shared);
    const float shift = job.centered ? sums[0] * per_column : 0.0F;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      values[i] = (values[i] - shift - (normalized[i] * (sums[1] * per_column))) *
                  statistics.inverse_deviation;
    }
    if (job.grad_residual != nullptr) {
      add(values, strip.load(job.grad_residual, row));
    }
    strip.store(job.grad_x, row, Octet<kDtype>::from(values));
  }
  const Strip<Dtype::kFloat32> shares{stride, strip.width, strip.column};
  if (job.grad_weight_shares != nullptr) {
    shares.store(job.grad_weight_shares, share, Octet<Dtype::kFloat32>::from(grad_weight));
  }
  if (job.grad_bias_shares != nullptr) {
    float grad_bias[kOctet];
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      grad_bias[i] = shared.grad_bias[i][threadIdx.x];
    }
    shares.store(job.grad_bias_shares, share, Octet<Dtype::kFloat32>::from(grad_bias));
  }
}

}  // namespace

void CudaKernels::norm(const NormJob& job) const {
  clear_lines(job.report, job.x, stream_);
  const Teams teams(job.x, kStrips, kForwardThreads);
  with_dtype(job.x.dtype, [&]<Dtype kDtype>() {
    launch(norm_kernel<kDtype>, teams.blocks(job.x, kAmaxCandidates), teams.threads(), stream_, job,
           teams);
  });
}

int64_t CudaKernels::norm_shares(const Matrix& x) const {
  const Teams teams(x, 1, kUsualBackwardThreads);
  return teams.blocks(x, kBackwardBlocks) * teams.per_block;
}

void CudaKernels::norm_backward(const NormBackwardJob& job) const {
  const Teams teams(job.x, 1, kUsualBackwardThreads);
  with_dtype(job.x.dtype, [&]<Dtype kDtype>() {
    launch(norm_backward_kernel<kDtype>, teams.blocks(job.x, kBackwardBlocks), teams.threads(),
           stream_, job, teams);
  });
}

}  // namespace torchfp8::cuda
