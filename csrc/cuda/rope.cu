// The rotary embedding of q and k, with their heads' norms, forward and backward.
//
// A team of lanes holds one head of one token, and a lane the two octets that rotate into each
// other. A block keeps to a run of four heads, for which each lane reads its cosines and sines
// once.
//
//   head:  | 0 | 1 | 2 | 0 | 1 | 2 | 3 | 3 |     by lane, for 48 rotated elements of 64
//
// Traffic per element: one value read and one written. A norm's backward also reads its input.
#include "cuda/affine.cuh"
#include "cuda/kernels.h"

namespace torchfp8::cuda {
namespace {

constexpr int kRopeThreads = 256;
constexpr int kHeadsInRun = 4;
// With a dozen runs, that is several waves on any GPU. More would only add shares to sum.
constexpr int kMostBlocksOfRun = 256;

enum class Pass : uint8_t { kPlain, kNormForward, kNormBackward };

TORCHFP8_INLINE int runs_of(const RopePart& part) { return ceil_div(part.heads, kHeadsInRun); }

struct RopeGrid {
  int team_size = 1;  // A power of two, so a team may have idle lanes.
  int runs = 0;
  int blocks_of_run;

  explicit RopeGrid(const RopeJob& job) {
    while (team_size * kHeadMultiple < job.head_dim) {
      team_size *= 2;
    }
    for (const RopePart& part : job.parts) {
      runs += runs_of(part);
    }
    blocks_of_run = static_cast<int>(
        smaller<int64_t>(kMostBlocksOfRun, ceil_div(job.sequences * job.length, teams())));
  }

  TORCHFP8_INLINE int teams() const { return kRopeThreads / team_size; }
  int blocks() const { return runs * blocks_of_run; }
};

using Pair = float[2][kOctet];

// Where a lane's two octets lie in a head.
struct Lane {
  int columns[2];
  bool exists;
  bool is_rotary;

  __device__ __forceinline__ Lane(const RopeJob& job, int index)
      : exists(index * kHeadMultiple < job.head_dim),
        is_rotary(index * kHeadMultiple < job.rotary_dim) {
    columns[0] = index * (is_rotary ? kOctet : kHeadMultiple);
    columns[1] = columns[0] + (is_rotary ? job.rotary_dim / 2 : kOctet);
  }

  template <Dtype kDtype>
  __device__ __forceinline__ void load(const void* data, int64_t head, Pair& values) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Octet<kDtype> octet = Octet<kDtype>::load(data, head + columns[half]);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        values[half][i] = octet[i];
      }
    }
  }

  template <Dtype kDtype>
  __device__ __forceinline__ void prefetch(const void* data, int64_t head) const {
#pragma unroll
    for (const int column : columns) {
      prefetch_global(static_cast<const char*>(data) + ((head + column) * element_bytes(kDtype)));
    }
  }
};

// One token's angles for one lane.
class Rotation {
 public:
  __device__ __forceinline__ void load(const RopeJob& job, int64_t offset, const Lane& lane) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      load_parameter(job.cos, offset + lane.columns[half], 1.0F, own_[half]);
      // Backward multiplies by the transpose, in which the two sines change places.
      const bool takes_first = (half == 0) != job.is_backward;
      load_parameter(job.sin, offset + (takes_first ? lane.columns[0] : lane.columns[1]), 0.0F,
                     other_[half]);
#pragma unroll
      for (float& sine : other_[half]) {
        sine = takes_first ? -sine : sine;
      }
    }
  }

  __device__ __forceinline__ void apply(Pair& values) const {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const float first = values[0][i];
      values[0][i] = (first * own_[0][i]) + (values[1][i] * other_[0][i]);
      values[1][i] = (values[1][i] * own_[1][i]) + (first * other_[1][i]);
    }
  }

 private:
  Pair own_ = {};
  Pair other_ = {};
};

// A head's RMSNorm. The whole warp calls these together, with zeros in lanes that have no element.
class HeadNorm {
 public:
  __device__ __forceinline__ HeadNorm(const RopeJob& job, const RopePart& part, const Lane& lane,
                                      int team_size)
      : team_size_(team_size),
        per_element_(1.0F / static_cast<float>(job.head_dim)),
        epsilon_(job.epsilon) {
    if (lane.exists) {
      load_parameter(part.norm_weight, lane.columns[0], 1.0F, weight_[0]);
      load_parameter(part.norm_weight, lane.columns[1], 1.0F, weight_[1]);
    }
  }

  __device__ __forceinline__ void forward(Pair& x) const {
    const float factor = rsqrtf(mean_of_products(x, x) + epsilon_);
    for_each([&](int half, int i) { x[half][i] *= factor * weight_[half][i]; });
  }

  // See norm_backward_kernel for the formula.
  __device__ __forceinline__ void backward(Pair& grad, Pair& x, bool counts,
                                           Pair& grad_weight) const {
    const float factor = rsqrtf(mean_of_products(x, x) + epsilon_);
    const float normalizer = counts ? factor : 0.0F;  // Without an epsilon, zeros have no factor.
    for_each([&](int half, int i) {
      x[half][i] *= normalizer;
      grad_weight[half][i] += grad[half][i] * x[half][i];
      grad[half][i] *= weight_[half][i];
    });
    const float slope = mean_of_products(grad, x);
    for_each(
        [&](int half, int i) { grad[half][i] = (grad[half][i] - (x[half][i] * slope)) * factor; });
  }

 private:
  template <class Work>
  static __device__ __forceinline__ void for_each(const Work& work) {
#pragma unroll
    for (int i = 0; i < 2 * kOctet; ++i) {
      work(i / kOctet, i % kOctet);
    }
  }

  __device__ __forceinline__ float mean_of_products(const Pair& a, const Pair& b) const {
    float sum = 0;
    for_each([&](int half, int i) { sum += a[half][i] * b[half][i]; });
#pragma unroll 1
    for (int distance = team_size_ / 2; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    return sum * per_element_;
  }

  int team_size_;
  float per_element_;
  float epsilon_;
  Pair weight_ = {};
};

struct RopeShared {
  float grad_weight[kRopeThreads * kHeadMultiple];  // [team][column]
};

// The whole block calls this. It writes its share of both weights' gradients, of which one is zero.
__device__ __forceinline__ void write_share(const RopeJob& job, const RopeGrid& grid, int part,
                                            const Lane& lane, const Pair& grad_weight,
                                            RopeShared& shared) {
  const int pitch = grid.team_size * kHeadMultiple;
  const int team = static_cast<int>(threadIdx.x) / grid.team_size;
#pragma unroll
  for (int i = 0; i < 2 * kOctet; ++i) {
    shared.grad_weight[(team * pitch) + lane.columns[i / kOctet] + (i % kOctet)] =
        grad_weight[i / kOctet][i % kOctet];
  }
  __syncthreads();
  float* share = job.grad_weight_shares + (int64_t{blockIdx.x} * 2 * job.head_dim);
  for (int column = static_cast<int>(threadIdx.x); column < job.head_dim; column += kRopeThreads) {
    float sum = 0;
    for (int each = 0; each < grid.teams(); ++each) {
      sum += shared.grad_weight[(each * pitch) + column];
    }
    share[column] = part == kQuery ? sum : 0.0F;
    share[job.head_dim + column] = part == kKey ? sum : 0.0F;
  }
}

template <Dtype kDtype, Pass kPass>
__global__ void __launch_bounds__(kRopeThreads, 2)
    rope_kernel(const TORCHFP8_GRID_CONSTANT RopeJob job, const RopeGrid grid) {
  int run = static_cast<int>(blockIdx.x) % grid.runs;
  int name = kQuery;
  for (; run >= runs_of(job.parts[name]); ++name) {
    run -= runs_of(job.parts[name]);
  }
  const RopePart& part = job.parts[name];
  const int heads = smaller(kHeadsInRun, part.heads - (run * kHeadsInRun));
  const Lane lane(job, static_cast<int>(threadIdx.x) % grid.team_size);
  const bool rotates = lane.is_rotary && name != kValue;
  const bool normalizes = kPass != Pass::kPlain && name != kValue;
  const bool reads_input = kPass == Pass::kNormBackward && normalizes;
  const HeadNorm norm(job, part, lane, grid.team_size);
  Pair grad_weight = {};

  const auto length = static_cast<unsigned>(job.length);
  const unsigned tokens = static_cast<unsigned>(job.sequences) * length;
  // A team past the last token stays for the shuffles.
  for (unsigned first = blockIdx.x / grid.runs * grid.teams(); first < tokens;
       first += grid.blocks_of_run * grid.teams()) {
    const unsigned token = first + (threadIdx.x / grid.team_size);
    const bool works = lane.exists && token < tokens;
    const unsigned sequence = token / length;
    const unsigned position = token % length;
    int64_t source = part.source.offset(sequence, position, run * kHeadsInRun);
    int64_t target = part.target.offset(sequence, position, run * kHeadsInRun);
    int64_t input = part.norm_input.offset(sequence, position, run * kHeadsInRun);
#pragma unroll 1
    for (int head = 0; works && head < heads; ++head) {
      lane.prefetch<kDtype>(part.source.data, source + (head * part.source.head_stride));
      if (reads_input) {
        lane.prefetch<kDtype>(part.norm_input.data, input + (head * part.norm_input.head_stride));
      }
    }
    Rotation rotation;
    if (works && rotates) {
      rotation.load(job, job.table_offset(sequence, position), lane);
    }
#pragma unroll 1
    for (int head = 0; head < heads; ++head) {
      Pair values = {};
      if (works) {
        lane.load<kDtype>(part.source.data, source, values);
      }
      if (kPass == Pass::kNormForward && normalizes) {
        norm.forward(values);
      }
      if (rotates) {
        rotation.apply(values);
      }
      if (reads_input) {
        Pair x = {};
        if (works) {
          lane.load<kDtype>(part.norm_input.data, input, x);
        }
        norm.backward(values, x, works, grad_weight);
      }
      if (works) {
        Octet<kDtype>::from(values[0]).store(part.target.data, target + lane.columns[0]);
        Octet<kDtype>::from(values[1]).store(part.target.data, target + lane.columns[1]);
      }
      source += part.source.head_stride;
      target += part.target.head_stride;
      input += part.norm_input.head_stride;
    }
  }
  if constexpr (kPass == Pass::kNormBackward) {
    TORCHFP8_SHARED(RopeShared, shared);
    write_share(job, grid, name, lane, grad_weight, shared);
  }
}

}  // namespace

int64_t CudaKernels::rope_shares(const RopeJob& job) const { return RopeGrid(job).blocks(); }

void CudaKernels::rope(const RopeJob& job) const {
  const RopeGrid grid(job);
  with_dtype(job.dtype, [&]<Dtype kDtype>() {
    auto* kernel = rope_kernel<kDtype, Pass::kPlain>;
    if (job.has_norms()) {
      kernel = job.is_backward ? rope_kernel<kDtype, Pass::kNormBackward>
                               : rope_kernel<kDtype, Pass::kNormForward>;
    }
    launch(kernel, grid.blocks(), kRopeThreads, stream_, job, grid);
  });
}

}  // namespace torchfp8::cuda
