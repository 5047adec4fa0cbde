// The amaxes of an activation's results, for the casts whose tiles span an axis. The results are
// computed and dropped, which moves fewer bytes than writing them and reading them back. A warp
// owns 256 columns and every `phases`-th row of them; a lane owns eight columns.
// Traffic per element, in bf16: 4 bytes read, forward and backward; nothing if the amaxes are
// known.
#include "cuda/activation_reader.cuh"
#include "cuda/kernels.h"
#include "cuda/producer.cuh"

namespace torchfp8::cuda {
namespace {

constexpr int kMeasureThreads = 256;
constexpr int kWarpsInGrid = kAmaxCandidates * kMeasureThreads / kWarp;
constexpr int kWarpColumns = kWarp * kOctet;
// In bf16, these rows of two blocks are 64 KiB in flight for each SM. An H100's share of 3 TB/s
// takes 23 KB for each microsecond of latency.
constexpr int kRowsAhead = 4;

template <bool kBackward>
constexpr int kFirstResult = kBackward ? kOfGate : kHidden;

struct WarpLayout {
  int bands;   // Of kWarpColumns columns.
  int phases;  // Warps that share a band.

  explicit WarpLayout(const Matrix& x)
      : bands(static_cast<int>(ceil_div(x.columns, kWarpColumns))),
        phases(static_cast<int>(smaller<int64_t>(x.rows, larger(1, kWarpsInGrid / bands)))) {}

  int blocks() const {
    return smaller(kAmaxCandidates, ceil_div(bands * phases, kMeasureThreads / kWarp));
  }

  // Calls `work(first row, column)` for each of this thread's tasks: one, unless rows are vast.
  template <class Work>
  __device__ __forceinline__ void for_each_task(const Work& work) const {
    const int thread = static_cast<int>((blockIdx.x * kMeasureThreads) + threadIdx.x);
    // From a reduction, so that the compiler knows that the lanes take the same branches.
    const auto warp = static_cast<int>(warp_max(thread / kWarp));
    for (int task = warp; task < bands * phases; task += kWarpsInGrid) {
      work(task / bands,
           (int64_t{task % bands} * kWarpColumns) + (int64_t{thread % kWarp} * kOctet));
    }
  }
};

struct MeasureShared {
  BlockMax<kMeasureThreads> of_result[kActivationResults];
};

// The rows' amaxes, for the results that a direction has. Lane r keeps the address for result r, so
// one atomic instruction serves them all.
template <bool kBackward>
class RowAmaxes {
 public:
  __device__ __forceinline__ explicit RowAmaxes(const ActivationJob& job) {
    const int lane = static_cast<int>(threadIdx.x) % kWarp;
    if (lane >= kFirstResult<kBackward> && lane < kActivationResults) {
      lines_ = reinterpret_cast<uint32_t*>(job.outputs[lane].report.lines);
    }
#pragma unroll
    for (int result = kFirstResult<kBackward>; result < kActivationResults; ++result) {
      wanted_ += job.outputs[result].report.lines != nullptr ? 1 : 0;
    }
    wanted_ = anew(wanted_);  // Or the compiler reads the pointers again for each row.
  }

  // The whole warp calls this together.
  template <Dtype kDtype>
  __device__ __forceinline__ void add(int row, const Octet<kDtype> (&results)[kActivationResults]) {
    if (wanted_ == 0) {
      return;
    }
    uint32_t own = 0;
#pragma unroll
    for (int result = kFirstResult<kBackward>; result < kActivationResults; ++result) {
      const uint32_t amax = warp_max(results[result].template amax<!kBackward>());
      own = result == kFirstResult<kBackward> || is_lane(result) ? amax : own;
    }
    if (lines_ != nullptr) {
      atomicMax(lines_ + row, own);
    }
  }

 private:
  static __device__ __forceinline__ bool is_lane(unsigned lane) {
    return threadIdx.x % kWarp == lane;
  }

  unsigned wanted_ = 0;
  uint32_t* lines_ = nullptr;
};

// Raises `amaxes` by one strip, from `row` down.
template <Dtype kDtype, bool kBackward>
__device__ __forceinline__ void measure_strip(const ActivationJob& job, int row, int64_t column,
                                              int step, uint32_t (&amaxes)[kActivationResults]) {
  constexpr int kFirst = kFirstResult<kBackward>;
  const Matrix& shape = job.gate.x;
  // Lanes to the right of the matrix repeat its last columns, which changes no row's amax.
  RowReader<kDtype, kBackward> reader(job, row, smaller(column, (shape.columns - 1) & -kOctet),
                                      step);
  RowAmaxes<kBackward> of_rows(job);
  Reporter<kDtype> reporters[kActivationResults];
  const auto add = [&](const Octet<kDtype>(&results)[kActivationResults]) {
#pragma unroll
    for (int result = kFirst; result < kActivationResults; ++result) {
      reporters[result].of_columns.template raise_to</*kHasSigns=*/!kBackward>(results[result]);
    }
    of_rows.add(row, results);
  };
  const auto rows = static_cast<int>(shape.rows);  // They fit an int, since a GEMM's sides do.
#pragma unroll 1
  for (int ahead = 1; ahead < kRowsAhead && row < rows - (ahead * step); ++ahead) {
    reader.prefetch(ahead);
  }
  with_function(job.activation, [&](const auto& function) {
#pragma unroll 1
    for (;; row += step) {
      if (row < rows - (kRowsAhead * step)) {
        reader.prefetch(kRowsAhead);
      }
      const bool has_next = row < rows - step;
      const auto inputs = reader.take(has_next);
      if constexpr (kBackward) {
        add(BackwardResults<kDtype, /*kMagnitudes=*/true>(Curves::of(function, inputs.gate), inputs)
                .of);
      } else {
        add({{}, {}, activated(function, inputs.gate).times(inputs.up)});
      }
      if (!has_next) {
        break;
      }
    }
  });
#pragma unroll
  for (int result = kFirst; result < kActivationResults; ++result) {
    const ActivationOutput& output = job.outputs[result];
    const Strip<kDtype> strip{shape.rows, output.first_column + shape.columns,
                              output.first_column + column};
    amaxes[result] = larger(amaxes[result], reporters[result].finish(output.report, strip));
  }
}

// The grid's 512 blocks pass through an H100's 132 SMs in one or two nearly full waves.
template <Dtype kDtype, bool kBackward>
__global__ void __launch_bounds__(kMeasureThreads, kBackward || kDtype == Dtype::kFloat32 ? 2 : 4)
    activation_amax_kernel(const TORCHFP8_GRID_CONSTANT ActivationJob job, const WarpLayout warps) {
  TORCHFP8_SHARED(MeasureShared, shared);
  uint32_t amaxes[kActivationResults] = {};
  if (!job.is_known()) {
    warps.for_each_task([&](int row, int64_t column) {
      measure_strip<kDtype, kBackward>(job, row, column, warps.phases, amaxes);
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
  const WarpLayout warps(shape);
  with_dtype(shape.dtype, [&]<Dtype kDtype>() {
    launch(job.is_backward() ? activation_amax_kernel<kDtype, true>
                             : activation_amax_kernel<kDtype, false>,
           warps.blocks(), kMeasureThreads, stream_, job, warps);
  });
}

}  // namespace torchfp8::cuda
