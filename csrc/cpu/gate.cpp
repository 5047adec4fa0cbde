// The gate between experts' GEMMs, in bands that are cast while they are in the cache.
#include "cpu/grouped.h"
#include "cpu/vector_math.h"

namespace torchfp8::cpu {
namespace {

// One row of gate and up, with its bias. A gate lies `kStep` floats after the one before.
struct GateInputs {
  const float* gate_up;
  const float* bias;
  int64_t width;
  float weight;
};

template <int kStep>
[[gnu::always_inline]] inline Gate::Point point_at(const Gate& gate, const GateInputs& x,
                                                   int64_t gate_at) {
  const int64_t up_at = gate_at + (kStep == 1 ? x.width : 1);
  return gate.at<VectorMath>(x.gate_up[gate_at] + x.bias[gate_at],
                             x.gate_up[up_at] + x.bias[up_at]);
}

template <int kStep>
[[gnu::always_inline]] inline float compute(Gate gate, GateInputs x, const float* grad,
                                            float* result) {
  if (grad == nullptr) {
#pragma omp simd
    for (int64_t i = 0; i < x.width; ++i) {
      result[i] = x.weight * point_at<kStep>(gate, x, i * kStep).hidden;
    }
    return 0;
  }
  float* of_up = result + (kStep == 1 ? x.width : 1);
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < x.width; ++i) {
    result[i * kStep] = x.weight * grad[i] * point_at<kStep>(gate, x, i * kStep).by_gate;
    of_up[i * kStep] = x.weight * grad[i] * point_at<kStep>(gate, x, i * kStep).by_up;
    sum += grad[i] * point_at<kStep>(gate, x, i * kStep).hidden;
  }
  return sum;
}

// `grad` is null in forward. Backward returns the gradient of the row's weight.
TORCHFP8_VECTORIZED float compute_row(const Gate& gate, const GateInputs& x, const float* grad,
                                      float* result) {
  return gate.is_interleaved ? compute<2>(gate, x, grad, result)
                             : compute<1>(gate, x, grad, result);
}

}  // namespace

void CpuKernels::gate(const GateJob& job) const {
  const int64_t width = job.hidden_width();
  const Dtype dtype = job.result.x.dtype;
  const auto read = [&](const void* matrix, int64_t row, std::vector<float>& values) {
    const int64_t count = std::ssize(values);
    lanes_.widen(static_cast<const char*>(matrix) + (row * count * element_bytes(dtype)), dtype,
                 count, values.data());
  };
  in_bands(threads_, lanes_, job.result, [&](Band& band) {
    std::vector<float> gate_up(2 * width);
    std::vector<float> bias(2 * width);
    std::vector<float> grad(width);
    if (job.bias != nullptr) {
      read(job.bias, band.group.index, bias);
    }
    for (int i = 0; i < band.rows; ++i) {
      const int64_t row = band.group.first_row + band.first_row + i;
      if (job.is_backward) {
        decode_row(lanes_, job.saved, row, gate_up.data());
        read(job.grad, row, grad);
      } else {
        read(job.gate_up, row, gate_up);
      }
      const float weight = job.row_weights == nullptr ? 1 : job.row_weights[row];
      const float sum = compute_row(job.gate, {gate_up.data(), bias.data(), width, weight},
                                    job.is_backward ? grad.data() : nullptr, band.row(i));
      if (job.row_sums != nullptr) {
        job.row_sums[row] = sum;
      }
      auto* values = static_cast<char*>(job.values);
      const int64_t offset = row * job.result.x.columns * element_bytes(dtype);
      band.round_row(i, dtype, values == nullptr ? nullptr : values + offset);
    }
    band.cast(job.column_sums_of(band.group));
  });
}

}  // namespace torchfp8::cpu
