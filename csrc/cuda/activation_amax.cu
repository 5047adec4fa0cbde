// The amaxes of an activation's results, for the casts whose tiles span an axis. The results are
// computed and dropped, which moves fewer bytes than writing them and reading them back. A warp
// owns 256 columns and every `phases`-th row of them; a lane owns eight columns.
// Traffic per element, in bf16: 4 bytes read, forward and backward; nothing if the amaxes are
// known.
#include "cuda/activation.cuh"
#include "cuda/kernels.h"
#include "cuda/producer.cuh"

namespace torchfp8::cuda {
namespace {

constexpr int kMeasureThreads = 256;
constexpr int kWarpsInGrid = kAmaxCandidates * kMeasureThreads / kWarp;
constexpr int kWarpColumns = kWarp * kOctet;

struct Division {
  int bands;   // Of kWarpColumns columns.
  int phases;  // Warps that share a band.

  explicit Division(const Matrix& x)
      : bands(static_cast<int>(ceil_div(x.columns, kWarpColumns))),
        phases(static_cast<int>(smaller<int64_t>(x.rows, larger(1, kWarpsInGrid / bands)))) {}

  int blocks() const {
    return smaller(kAmaxCandidates, ceil_div(bands * phases, kMeasureThreads / kWarp));
  }

  // Calls `work(first row, column)` for each of this thread's tasks: one, unless rows are vast.
  template <class Work>
  __device__ __forceinline__ void for_each_task(const Work& work) const {
    const int thread = static_cast<int>((blockIdx.x * kMeasureThreads) + threadIdx.x);
    for (int task = thread / kWarp; task < bands * phases; task += kWarpsInGrid) {
      work(task / bands,
           (int64_t{task % bands} * kWarpColumns) + (int64_t{thread % kWarp} * kOctet));
    }
  }
};

struct MeasureShared {
  BlockMax<kMeasureThreads> of_result[kActivationResults];
};

// Walks down eight columns of an input, `step` rows at a time. Right of the matrix it gives zeros,
// and for an absent input ones. Codes take two words of an octet, and their scale a third.
template <Dtype kDtype, bool kMayBeAbsent = false>
class Walker {
 public:
  __device__ __forceinline__ Walker(const ActivationInput& input, bool is_fp8, int64_t row,
                                    int64_t column, int step)
      : is_fp8_(is_fp8), reads_(input.exists() && column < input.x.columns) {
    if (kMayBeAbsent && !input.exists()) {
      idle_ = is_fp8 ? Octet<kDtype>{{kCodesOfOne, kCodesOfOne, to_bits(1.0F)}} : ones<kDtype>();
    }
    if (reads_ && is_fp8) {
      next_ = codes_of(input, row, column);
      step_ = step * padded(input.x.columns);
      scales_ = scale_of(input, 0, column);
    } else if (reads_) {
      next_ = address_of(input.x, row, column);
      step_ = step * input.x.row_stride * element_bytes(kDtype);
    }
  }

  // `row` is the one whose turn it is, and `exists` whether the matrix has it.
  __device__ __forceinline__ Octet<kDtype> load(int64_t row, bool exists) {
    Octet<kDtype> octet = idle_;
    if (reads_ && exists) {
      if (is_fp8_) {
        const uint2 codes = load_codes(next_);
        octet.words[0] = codes.x;
        octet.words[1] = codes.y;
        octet.words[2] = to_bits(scales_[row]);
      } else {
        octet = Octet<kDtype>::load(next_, 0);
      }
    }
    next_ += step_;
    return octet;
  }

  __device__ __forceinline__ Floats values(const Octet<kDtype>& octet) const {
    return is_fp8_ ? Floats::decoded({octet.words[0], octet.words[1]}, from_bits(octet.words[2]))
                   : Floats::of(octet);
  }

 private:
  bool is_fp8_;
  bool reads_;
  Octet<kDtype> idle_{};
  const char* next_ = nullptr;
  int64_t step_ = 0;
  const float* scales_ = nullptr;
};

// Raises `amaxes` by one strip, from `row` down.
template <Dtype kDtype, bool kBackward>
__device__ __forceinline__ void measure_strip(const ActivationJob& job, int64_t row, int64_t column,
                                              int step, uint32_t (&amaxes)[kActivationResults]) {
  constexpr int kRowsInFlight = kBackward || kDtype == Dtype::kFloat32 ? 1 : 2;
  const Matrix& shape = job.gate.x;
  const bool is_fp8 = kBackward && job.gate.scale != nullptr;
  Walker<kDtype> gates(job.gate, is_fp8, row, column, step);
  Walker<kDtype, true> ups(job.up, is_fp8, row, column, step);
  Walker<kDtype> grads({job.grad}, false, row, column, step);
  Reporter<kDtype> reporters[kActivationResults];
#pragma unroll 1
  for (; row < shape.rows; row += int64_t{kRowsInFlight} * step) {
    Octet<kDtype> loaded[kRowsInFlight][3];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int64_t own = row + (int64_t{i} * step);
      const bool exists = i == 0 || own < shape.rows;
      loaded[i][0] = gates.load(own, exists);
      loaded[i][1] = ups.load(own, exists);
      loaded[i][2] = grads.load(own, kBackward && exists);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      // Past the last row the results are zeros, which may as well count for the first.
      const int64_t own = row + (int64_t{i} * step) < shape.rows ? row + (int64_t{i} * step) : row;
      const auto& [gate, up, grad] = loaded[i];
      const Activated<kDtype> activated(job.activation, gates.values(gate), ups.values(up));
      reporters[kHidden].add(job.outputs[kHidden].report, own, activated.hidden());
      if constexpr (kBackward) {
        reporters[kOfGate].add(job.outputs[kOfGate].report, own, activated.grad_gate(grad));
        reporters[kOfUp].add(job.outputs[kOfUp].report, own, activated.grad_up(grad));
      }
    }
  }
#pragma unroll
  for (int result = kBackward ? kOfGate : kHidden; result < kActivationResults; ++result) {
    const ActivationOutput& output = job.outputs[result];
    const Strip<kDtype> strip{shape.rows, output.first_column + shape.columns,
                              output.first_column + column};
    amaxes[result] = larger(amaxes[result], reporters[result].finish(output.report, strip));
  }
}

// The grid's 512 blocks pass through an H100's 132 SMs in two nearly full waves.
template <Dtype kDtype, bool kBackward>
__global__ void __launch_bounds__(kMeasureThreads, 2)
    activation_amax_kernel(const TORCHFP8_GRID_CONSTANT ActivationJob job,
                           const Division division) {
  TORCHFP8_SHARED(MeasureShared, shared);
  uint32_t amaxes[kActivationResults] = {};
  if (!job.is_known()) {
    division.for_each_task([&](int64_t row, int64_t column) {
      measure_strip<kDtype, kBackward>(job, row, column, division.phases, amaxes);
    });
  }
  if (job.outputs[kOfUp].first_column > 0) {  // The gradients are halves of one matrix.
    amaxes[kOfGate] = amaxes[kOfUp] = larger(amaxes[kOfGate], amaxes[kOfUp]);
  }
#pragma unroll
  for (int result = 0; result < kActivationResults; ++result) {
    shared.of_result[result].put(amaxes[result]);
  }
  __syncthreads();
#pragma unroll
  for (int result = 0; result < kActivationResults; ++result) {
    const ActivationOutput& output = job.outputs[result];
    report_block(output.report,
                 output.is_known() ? to_bits(*output.known) : shared.of_result[result].get());
  }
}

}  // namespace

void CudaKernels::measure_activation(const ActivationJob& job) const {
  const Matrix& shape = job.gate.x;
  for (const ActivationOutput& output : job.outputs) {
    if (output.first_column == 0) {
      clear_lines(output.report, {.rows = shape.rows, .columns = output.width}, stream_);
    }
  }
  const Division division(shape);
  with_dtype(shape.dtype, [&]<Dtype kDtype>() {
    launch(job.is_backward() ? activation_amax_kernel<kDtype, true>
                             : activation_amax_kernel<kDtype, false>,
           division.blocks(), kMeasureThreads, stream_, job, division);
  });
}

}  // namespace torchfp8::cuda
