// Cross-entropy and its gradient, in place. Each thread takes whole rows, widened to fp32.
#include <vector>

#include "cpu/kernels.h"
#include "cpu/traversal.h"
#include "cpu/vector_math.h"

namespace torchfp8::cpu {
namespace {

// One fp32 sum along a whole vocabulary would drop the smallest terms.
constexpr int64_t kTermsInASum = 1024;

// Replaces each logit by exp(logit - top).
TORCHFP8_VECTORIZED ExponentialSum exponentiate(float* values, int64_t count) {
  float top = ExponentialSum::empty().top;
#pragma omp simd reduction(max : top)
  for (int64_t i = 0; i < count; ++i) {
    top = values[i] > top ? values[i] : top;
  }
  double total = 0;
  for (int64_t first = 0; first < count; first += kTermsInASum) {
    const int64_t last = std::min(count, first + kTermsInASum);
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = first; i < last; ++i) {
      const float gap = values[i] - top;
      const uint32_t if_nan = magnitude(gap) > kInfinityBits ? kNanBits : 0;
      values[i] = from_bits(to_bits(decay_of(gap)) | if_nan);
      sum += values[i];
    }
    total += sum;
  }
  return {.top = top, .sum = static_cast<float>(total)};
}

// Returns the sum of the products.
TORCHFP8_VECTORIZED float scale_by(float* values, const float* slopes, float multiplier,
                                   int64_t count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) {
    values[i] = values[i] * slopes[i] * multiplier;
    sum += values[i];
  }
  return static_cast<float>(sum);
}

// One thread's buffers, and its work on a row.
class RowWorker {
 public:
  RowWorker(const Lanes& lanes, const CrossEntropyJob& job)
      : lanes_(lanes), job_(job), values_(padded(job.classes)), slopes_(job.classes, 1.0F) {}

  void run(int64_t row) {
    const int64_t label = job_.labels[row];
    if (!job_.counts(label)) {
      fill(row, job_.filler(label));
      return;
    }
    read(row);
    const Logit of_label{.value = values_[label], .slope = slopes_[label]};
    values_[label] = absent_logit().value;
    const RowLoss result =
        row_loss(exponentiate(values_.data(), job_.classes), of_label, job_.gain);
    job_.losses[row] = result.loss;
    if (job_.gain <= 0) {
      return;
    }
    const float sum = scale_by(values_.data(), slopes_.data(), result.multiplier, job_.classes);
    values_[label] = job_.label_gradients == nullptr ? result.label_gradient : 0.0F;
    write(row);
    if (job_.label_gradients != nullptr) {
      job_.label_gradients[row] = result.label_gradient;
      job_.sums[row] = sum;
      job_.amaxes[row] = from_bits(
          lanes_.amax(stream_run(lanes_, job_.matrix(), row, 0, job_.classes, values_.data())));
    }
  }

 private:
  void* address(int64_t row) const {
    return static_cast<char*>(job_.logits) + (row * job_.row_stride * element_bytes(job_.dtype));
  }

  void read(int64_t row) {
    lanes_.widen(address(row), job_.dtype, job_.classes, values_.data());
    if (job_.softcap > 0) {
      const Softcap softcap = Softcap::of_row(job_, row);
      for (int64_t i = 0; i < job_.classes; ++i) {
        const Logit logit = softcap(values_[i]);
        values_[i] = logit.value;
        slopes_[i] = logit.slope;
      }
    }
  }

  void write(int64_t row) { lanes_.narrow(values_.data(), job_.classes, job_.dtype, address(row)); }

  void fill(int64_t row, float value) {
    job_.losses[row] = value;
    if (job_.label_gradients != nullptr) {
      job_.label_gradients[row] = job_.sums[row] = job_.amaxes[row] = value;
    }
    if (job_.gain > 0) {
      std::ranges::fill(values_, value);
      write(row);
    }
  }

  const Lanes& lanes_;
  CrossEntropyJob job_;
  std::vector<float> values_;
  std::vector<float> slopes_;
};

}  // namespace

void CpuKernels::cross_entropy(const CrossEntropyJob& job) const {
  in_row_shares(threads_, job.matrix(), [&](int /*share*/, int64_t begin, int64_t end) {
    RowWorker worker(lanes_, job);
    for (int64_t row = begin; row < end; ++row) {
      worker.run(row);
    }
  });
}

}  // namespace torchfp8::cpu
