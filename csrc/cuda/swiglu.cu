// SwiGLU. A warp owns 256 columns and every `phases`-th row of them; a lane owns eight columns.
// Traffic per element: forward reads two values and writes one; backward reads three and writes
// two.
#include <initializer_list>

#include "cuda/kernels.h"
#include "cuda/producer.cuh"

namespace torchfp8::cuda {
namespace {

constexpr int kSwigluThreads = 256;
constexpr int kWarpsInGrid = kAmaxCandidates * kSwigluThreads / kWarp;
constexpr int kWarpColumns = kWarp * kOctet;

struct Division {
  int bands;   // Of kWarpColumns columns.
  int phases;  // Warps that share a band.

  explicit Division(const Matrix& x)
      : bands(static_cast<int>(ceil_div(x.columns, kWarpColumns))),
        phases(static_cast<int>(smaller<int64_t>(x.rows, larger(1, kWarpsInGrid / bands)))) {}

  int blocks() const {
    return smaller(kAmaxCandidates, ceil_div(bands * phases, kSwigluThreads / kWarp));
  }

  // Calls `work(strip, first row)` for each of this thread's tasks: one, unless rows are vast.
  template <class StripType, class Work>
  __device__ __forceinline__ void for_each_task(const Matrix& x, const Work& work) const {
    const int thread = static_cast<int>((blockIdx.x * kSwigluThreads) + threadIdx.x);
    for (int task = thread / kWarp; task < bands * phases; task += kWarpsInGrid) {
      const int64_t column =
          (static_cast<int64_t>(task % bands) * kWarpColumns) + (int64_t{thread % kWarp} * kOctet);
      work(StripType{x.rows, x.columns, column}, task / bands);
    }
  }
};

struct SwigluShared {
  BlockMax<kSwigluThreads> of_output[2];
};

// With four, all the blocks fit on an H100 at once. Scalar and fp32 code needs more registers.
template <Dtype kDtype, bool kVectorized>
constexpr int kSwigluBlocksPerSm = (kDtype != Dtype::kFloat32 && kVectorized) ? 4 : 2;

__device__ __forceinline__ float sigmoid(float value) { return 1.0F / (1.0F + expf(-value)); }

template <Dtype kDtype>
__device__ __forceinline__ Octet<kDtype> activate(const Octet<kDtype>& gate,
                                                  const Octet<kDtype>& up) {
  float values[kOctet];
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    values[i] = gate[i] * sigmoid(gate[i]);
  }
  const Octet<kDtype> rounded = Octet<kDtype>::from(values);
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    values[i] = rounded[i] * up[i];
  }
  return Octet<kDtype>::from(values);
}

template <Dtype kDtype, bool kVectorized>
__global__ void __launch_bounds__(kSwigluThreads, (kSwigluBlocksPerSm<kDtype, kVectorized>))
    swiglu_kernel(const SwigluJob job, const Division division) {
  TORCHFP8_SHARED(SwigluShared, shared);
  uint32_t amax = 0;
  division.for_each_task<Strip<kDtype, kVectorized>>(job.gate, [&](const auto& strip, int64_t row) {
    Reporter<kDtype> reporter;
    Octet<kDtype> next_gate = strip.load(job.gate.data, row);
    Octet<kDtype> next_up = strip.load(job.up, row);
    for (; row < strip.rows; row += division.phases) {
      // The next row is on its way while this one is computed.
      const Octet<kDtype> gate = next_gate;
      const Octet<kDtype> up = next_up;
      next_gate = strip.load(job.gate.data, row + division.phases);
      next_up = strip.load(job.up, row + division.phases);
      const Octet<kDtype> y = activate(gate, up);
      strip.store(job.y, row, y);
      reporter.add(job.report, row, y);
    }
    amax = larger(amax, reporter.finish(job.report, strip));
  });
  shared.of_output[0].put(amax);
  __syncthreads();
  report_block(job.report, shared.of_output[0].get());
}

template <Dtype kDtype, bool kVectorized>
__global__ void __launch_bounds__(kSwigluThreads, (kSwigluBlocksPerSm<kDtype, kVectorized>))
    swiglu_backward_kernel(const SwigluBackwardJob job, const Division division) {
  TORCHFP8_SHARED(SwigluShared, shared);
  uint32_t gate_amax = 0;
  uint32_t up_amax = 0;
  division.for_each_task<Strip<kDtype, kVectorized>>(job.gate, [&](const auto& strip, int64_t row) {
    Reporter<kDtype> of_gate;
    Reporter<kDtype> of_up;
    for (; row < strip.rows; row += division.phases) {
      const Octet<kDtype> gate = strip.load(job.gate.data, row);
      const Octet<kDtype> up = strip.load(job.up, row);
      const Octet<kDtype> grad = strip.load(job.grad_y, row);
      float to_gate[kOctet];
      float to_up[kOctet];
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        const float open = sigmoid(gate[i]);
        to_gate[i] = grad[i] * up[i] * silu_slope(gate[i], open);
        to_up[i] = grad[i] * (gate[i] * open);
      }
      const Octet<kDtype> grad_gate = Octet<kDtype>::from(to_gate);
      const Octet<kDtype> grad_up = Octet<kDtype>::from(to_up);
      strip.store(job.grad_gate, row, grad_gate);
      strip.store(job.grad_up, row, grad_up);
      of_gate.add(job.gate_report, row, grad_gate);
      of_up.add(job.up_report, row, grad_up);
    }
    gate_amax = larger(gate_amax, of_gate.finish(job.gate_report, strip));
    up_amax = larger(up_amax, of_up.finish(job.up_report, strip));
  });
  shared.of_output[0].put(gate_amax);
  shared.of_output[1].put(up_amax);
  __syncthreads();
  report_block(job.gate_report, shared.of_output[0].get());
  report_block(job.up_report, shared.of_output[1].get());
}

// Whether all these matrices, each shaped like `shape`, allow 16-byte accesses.
bool all_vectorizable(const Matrix& shape, std::initializer_list<const void*> matrices) {
  bool all = shape.columns % kOctet == 0;
  for (const void* data : matrices) {
    all = all && is_vectorizable(like(shape, data));
  }
  return all;
}

// Calls `function.operator()<dtype, vectorized>()`.
template <class Function>
void with_strip_type(Dtype dtype, bool vectorized, const Function& function) {
  with_dtype(dtype, [&]<Dtype kDtype>() {
    if (vectorized) {
      function.template operator()<kDtype, true>();
    } else {
      function.template operator()<kDtype, false>();
    }
  });
}

}  // namespace

void CudaKernels::swiglu(const SwigluJob& job) const {
  clear_lines(job.report, job.gate, stream_);
  const Division division(job.gate);
  with_strip_type(job.gate.dtype, all_vectorizable(job.gate, {job.gate.data, job.up, job.y}),
                  [&]<Dtype kDtype, bool kVectorized>() {
                    launch(swiglu_kernel<kDtype, kVectorized>, division.blocks(), kSwigluThreads,
                           stream_, job, division);
                  });
}

void CudaKernels::swiglu_backward(const SwigluBackwardJob& job) const {
  clear_lines(job.gate_report, job.gate, stream_);
  clear_lines(job.up_report, job.gate, stream_);
  const Division division(job.gate);
  const bool vectorized =
      all_vectorizable(job.gate, {job.gate.data, job.up, job.grad_y, job.grad_gate, job.grad_up});
  with_strip_type(job.gate.dtype, vectorized, [&]<Dtype kDtype, bool kVectorized>() {
    launch(swiglu_backward_kernel<kDtype, kVectorized>, division.blocks(), kSwigluThreads, stream_,
           job, division);
  });
}

}  // namespace torchfp8::cuda
