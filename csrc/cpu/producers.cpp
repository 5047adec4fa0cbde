// The norms. Each thread takes whole rows, widened to fp32.
#include <cmath>
#include <vector>

#include "cpu/affine.h"
#include "cpu/kernels.h"
#include "cpu/traversal.h"
#include "cpu/vector_math.h"

namespace torchfp8::cpu {
namespace {

// One row's worth of fp32, with zeros up to the padded width.
class Row {
 public:
  Row(const Lanes& lanes, const Matrix& shape)
      : lanes_(lanes), shape_(shape), values_(padded(shape.columns)) {}

  float* data() { return values_.data(); }

  const float* read(const void* matrix, int64_t row) {
    return read_run(lanes_, like(shape_, matrix), row, 0, shape_.columns, data());
  }

  void add(const float* other) {
    std::transform(data(), data() + shape_.columns, other, data(), std::plus());
  }

  void write(void* matrix, int64_t row) {
    lanes_.narrow(
        data(), shape_.columns, shape_.dtype,
        static_cast<char*>(matrix) + (row * shape_.columns * element_bytes(shape_.dtype)));
  }

 private:
  const Lanes& lanes_;
  Matrix shape_;
  std::vector<float> values_;
};

// One thread's part of a report.
class Reporter {
 public:
  Reporter(const Lanes& lanes, const Matrix& shape, const AmaxReport& report)
      : lanes_(lanes), shape_(shape), report_(report), of_columns_(padded(shape.columns)) {}

  static void clear(const AmaxReport& report, const Matrix& shape) {
    if (report.candidates != nullptr) {
      std::fill_n(report.candidates, kAmaxCandidates, 0.0F);
    } else if (report.lines != nullptr) {
      std::fill_n(report.lines, shape.rows + shape.columns, 0.0F);
    }
  }

  bool measures() const { return report_.candidates != nullptr || report_.lines != nullptr; }

  void add(int64_t row, const float* values) {
    lanes_.raise(values, padded(shape_.columns), of_columns_.data());
    if (report_.lines != nullptr) {
      report_.lines[row] =
          from_bits(lanes_.amax({values, Dtype::kFloat32, padded(shape_.columns)}));
    }
  }

  void finish() const {
    if (report_.candidates != nullptr) {
      raise_atomically(report_.candidates[0], std::ranges::max(of_columns_));
    }
    for (int64_t column = 0; report_.lines != nullptr && column < shape_.columns; ++column) {
      raise_atomically(report_.lines[shape_.rows + column], of_columns_[column]);
    }
  }

 private:
  const Lanes& lanes_;
  Matrix shape_;
  AmaxReport report_;
  std::vector<uint32_t> of_columns_;
};

TORCHFP8_VECTORIZED RowStatistics statistics_of(const float* x, int64_t width, const NormJob& job) {
  float mean = 0;
  if (job.centered) {
#pragma omp simd reduction(+ : mean)
    for (int64_t i = 0; i < width; ++i) {
      mean += x[i];
    }
    mean /= static_cast<float>(width);
  }
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < width; ++i) {
    squares += (x[i] - mean) * (x[i] - mean);
  }
  return {
      .mean = mean,
      .inverse_deviation = 1.0F / std::sqrt((squares / static_cast<float>(width)) + job.epsilon)};
}

// See norm_backward_kernel for the formula.
TORCHFP8_VECTORIZED void norm_gradient(const float* x, const float* grad, const float* weight,
                                       int64_t width, RowStatistics statistics, bool centered,
                                       float* grad_x) {
  float plain = 0;
  float weighted = 0;
#pragma omp simd reduction(+ : plain, weighted)
  for (int64_t i = 0; i < width; ++i) {
    plain += grad[i] * weight[i];
    weighted += grad[i] * weight[i] * statistics.normalize(x[i]);
  }
  const float shift = centered ? plain / static_cast<float>(width) : 0.0F;
  const float slope = weighted / static_cast<float>(width);
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    grad_x[i] = ((grad[i] * weight[i]) - shift - (statistics.normalize(x[i]) * slope)) *
                statistics.inverse_deviation;
  }
}

}  // namespace

int64_t CpuKernels::norm_shares(const Matrix& x) const {
  return thread_count(threads_, x.rows, x.rows * x.columns);
}

void CpuKernels::norm(const NormJob& job) const {
  const int64_t width = job.x.columns;
  Reporter::clear(job.report, job.x);
  in_row_shares(threads_, job.x, [&](int /*share*/, int64_t begin, int64_t end) {
    Row x(lanes_, job.x);
    Row y(lanes_, job.x);
    Reporter reporter(lanes_, job.x, job.report);
    ColumnsAffine affine(lanes_, job.affine, 0, width);
    for (int64_t row = begin; row < end; ++row) {
      const float* input = x.read(job.x.data, row);
      job.statistics[row] = statistics_of(input, width, job);
      if (job.y == nullptr && !reporter.measures()) {
        continue;
      }
      affine.apply(input, job.statistics[row], y.data());
      if (job.residual != nullptr) {
        y.add(x.read(job.residual, row));
      }
      if (job.y != nullptr) {
        y.write(job.y, row);
      }
      if (reporter.measures()) {
        affine.round_to(job.x.dtype, y.data());
        reporter.add(row, y.data());
      }
    }
    reporter.finish();
  });
}

void CpuKernels::norm_backward(const NormBackwardJob& job) const {
  const int64_t width = job.x.columns;
  const std::vector<float> weight = widened(lanes_, job.weight, 0, width, 1);
  in_row_shares(threads_, job.x, [&](int share, int64_t begin, int64_t end) {
    Row inputs(lanes_, job.x);
    Row grads(lanes_, job.x);
    Row grad_x(lanes_, job.x);
    std::vector<float> grad_weight(width);
    std::vector<float> grad_bias(width);
    for (int64_t row = begin; row < end; ++row) {
      const float* x = inputs.read(job.x.data, row);
      const float* grad = grads.read(job.grad_y, row);
      const RowStatistics statistics = job.statistics[row];
      norm_gradient(x, grad, weight.data(), width, statistics, job.centered, grad_x.data());
      for (int64_t i = 0; i < width; ++i) {
        grad_weight[i] += grad[i] * statistics.normalize(x[i]);
        grad_bias[i] += grad[i];
      }
      if (job.grad_residual != nullptr) {
        grad_x.add(grads.read(job.grad_residual, row));
      }
      grad_x.write(job.grad_x, row);
    }
    if (job.grad_weight_shares != nullptr) {
      std::ranges::copy(grad_weight, job.grad_weight_shares + (share * width));
    }
    if (job.grad_bias_shares != nullptr) {
      std::ranges::copy(grad_bias, job.grad_bias_shares + (share * width));
    }
  });
}

}  // namespace torchfp8::cpu
