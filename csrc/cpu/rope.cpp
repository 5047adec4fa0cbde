// The rotary embedding of q and k, with their heads' norms. Each thread takes whole tokens.
#include <array>
#include <cmath>
#include <cstring>

#include "cpu/kernels.h"
#include "cpu/traversal.h"
#include "cpu/vector_math.h"

namespace torchfp8::cpu {
namespace {

using Head = std::array<float, kWidestHead>;

// Backward multiplies by the transpose, in which the two sines change places.
TORCHFP8_VECTORIZED void rotate(float* x, const float* cos, const float* sin, int half,
                                bool is_backward) {
  const float* of_first = is_backward ? sin + half : sin;
  const float* of_second = is_backward ? sin : sin + half;
  const float sign = is_backward ? -1.0F : 1.0F;
#pragma omp simd
  for (int i = 0; i < half; ++i) {
    const float first = x[i];
    const float second = x[half + i];
    x[i] = (first * cos[i]) - (second * (sign * of_first[i]));
    x[half + i] = (second * cos[half + i]) + (first * (sign * of_second[i]));
  }
}

TORCHFP8_VECTORIZED float mean_of_products(const float* a, const float* b, int count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < count; ++i) {
    sum += a[i] * b[i];
  }
  return sum / static_cast<float>(count);
}

TORCHFP8_VECTORIZED void norm_forward(float* x, const float* weight, int count, float epsilon) {
  const float factor = 1 / std::sqrt(mean_of_products(x, x, count) + epsilon);
#pragma omp simd
  for (int i = 0; i < count; ++i) {
    x[i] *= factor * weight[i];
  }
}

// See norm_backward_kernel for the formula.
TORCHFP8_VECTORIZED void norm_backward(float* grad, float* x, const float* weight, int count,
                                       float epsilon, float* grad_weight) {
  const float factor = 1 / std::sqrt(mean_of_products(x, x, count) + epsilon);
#pragma omp simd
  for (int i = 0; i < count; ++i) {
    x[i] *= factor;
    grad_weight[i] += grad[i] * x[i];
    grad[i] *= weight[i];
  }
  const float slope = mean_of_products(grad, x, count);
#pragma omp simd
  for (int i = 0; i < count; ++i) {
    grad[i] = (grad[i] - (x[i] * slope)) * factor;
  }
}

// One thread's working memory and its steps. `share` is its share of the weights' gradients.
class TokenRotator {
 public:
  TokenRotator(const RopeJob& job, const Lanes& lanes, float* share)
      : job_(job), lanes_(lanes), share_(share) {
    for (int name = kQuery; job.has_norms() && name < kValue; ++name) {
      read(job.parts[name].norm_weight, 0, job.head_dim, weights_[name]);
    }
  }

  void run(int64_t sequence, int64_t position) {
    read(job_.cos, job_.table_offset(sequence, position), job_.rotary_dim, cos_);
    read(job_.sin, job_.table_offset(sequence, position), job_.rotary_dim, sin_);
    const int64_t bytes = element_bytes(job_.dtype);
    for (int name = kQuery; name < kRopeParts; ++name) {
      const RopePart& part = job_.parts[name];
      for (int head = 0; head < part.heads; ++head) {
        const int64_t source = part.source.offset(sequence, position, head);
        char* target = static_cast<char*>(part.target.data) +
                       (part.target.offset(sequence, position, head) * bytes);
        if (name == kValue) {
          std::memcpy(target, static_cast<const char*>(part.source.data) + (source * bytes),
                      job_.head_dim * bytes);
          continue;
        }
        read({part.source.data, job_.dtype}, source, job_.head_dim, values_);
        transform(name, part.norm_input.offset(sequence, position, head));
        lanes_.narrow(values_.data(), job_.head_dim, job_.dtype, target);
      }
    }
  }

 private:
  void read(const Parameter& source, int64_t first, int count, Head& values) const {
    lanes_.widen(static_cast<const char*>(source.data) + (first * element_bytes(source.dtype)),
                 source.dtype, count, values.data());
  }

  void transform(int name, int64_t input_offset) {
    const int count = job_.head_dim;
    if (job_.has_norms() && !job_.is_backward) {
      norm_forward(values_.data(), weights_[name].data(), count, job_.epsilon);
    }
    rotate(values_.data(), cos_.data(), sin_.data(), job_.rotary_dim / 2, job_.is_backward);
    if (job_.has_norms() && job_.is_backward) {
      read({job_.parts[name].norm_input.data, job_.dtype}, input_offset, count, input_);
      norm_backward(values_.data(), input_.data(), weights_[name].data(), count, job_.epsilon,
                    share_ + (int64_t{name} * count));
    }
  }

  const RopeJob& job_;
  const Lanes& lanes_;
  float* share_;
  Head weights_[2];
  Head cos_;
  Head sin_;
  Head values_;
  Head input_;
};

}  // namespace

int64_t CpuKernels::rope_shares(const RopeJob& job) const {
  const int64_t tokens = job.sequences * job.length;
  return thread_count(threads_, tokens, tokens * job.parts[kQuery].heads * job.head_dim);
}

void CpuKernels::rope(const RopeJob& job) const {
  in_shares(static_cast<int>(rope_shares(job)), job.sequences * job.length,
            [&](int64_t index, int64_t begin, int64_t end) {
              float* share = job.grad_weight_shares;
              if (share != nullptr) {
                share += index * 2 * job.head_dim;
                std::fill_n(share, 2 * job.head_dim, 0.0F);
              }
              TokenRotator rotator(job, lanes_, share);
              for (int64_t token = begin; token < end; ++token) {
                rotator.run(token / job.length, token % job.length);
              }
            });
}

}  // namespace torchfp8::cpu
