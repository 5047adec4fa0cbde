// An MLP's activation, forward and backward, as plain data: hidden = activation(gate) * up, or
// without `up`, activation(gate). It is rounded after each step, as torch's separate operators
// round.
#pragma once

#include <cmath>

#include "core/producer_job.h"

namespace torchfp8 {

enum class Activation : uint8_t { kSilu, kGelu, kGeluTanh, kSquaredRelu };

// How gate and up wait for backward in FP8.
constexpr Scaling kSavedScaling{
    .format = Format::kE4M3, .tile = {.rows = 1, .columns = kBlock}, .rounding = Rounding::kPow2};

// With `scale`, which only backward takes, `x.data` holds padded FP8 data in kSavedScaling.
struct ActivationInput {
  Matrix x;
  const float* scale = nullptr;

  TORCHFP8_INLINE bool exists() const { return x.data != nullptr; }
};

// A result is the columns from `first_column` on of a matrix that is `width` wide. So the two
// gradients can be the halves of one. Null outputs are skipped.
struct ActivationOutput {
  int64_t width = 0;
  int64_t first_column = 0;  // A multiple of kBlock, unless only `values` is set.

  // Kernels::activate writes these. The last four are as in QuantizeJob.
  void* values = nullptr;  // Contiguous, in gate's dtype.
  Orientation rows;
  Orientation columns;
  float* block_amax = nullptr;
  float* column_sums = nullptr;

  // Kernels::measure_activation writes either or both parts of this. Halves share theirs.
  AmaxReport report;
  const float* known = nullptr;  // If it points to a positive value, that is every candidate.

  TORCHFP8_INLINE bool is_cast() const {
    return rows.wanted() || columns.wanted() || block_amax != nullptr || column_sums != nullptr;
  }
  TORCHFP8_INLINE bool is_written() const { return values != nullptr || is_cast(); }
  TORCHFP8_INLINE bool is_measured() const {
    return report.candidates != nullptr || report.lines != nullptr;
  }
  TORCHFP8_INLINE bool is_known() const { return known != nullptr && *known > 0; }

  TORCHFP8_INLINE CastTarget target(int64_t height) const {
    return {height, width, rows, columns, block_amax, column_sums};
  }
  TORCHFP8_INLINE BlockPlace place_of(BlockPlace from) const {
    const unsigned across = from.across + static_cast<unsigned>(first_column / kBlock);
    return {from.down, across,
            (from.down * static_cast<unsigned>(ceil_div(width, kBlock))) + across};
  }
};

// Forward's first two results are gate and up themselves, to be saved: they take only `rows`, in
// kSavedScaling. Backward's are their gradients.
enum ActivationResult : uint8_t { kOfGate, kOfUp, kHidden, kActivationResults };

// The CUDA kernels read only whole vectors. So the elements of an input's row are adjacent, start
// on a 16-byte boundary, and are followed by zeros up to a multiple of this.
constexpr int kActivationRowMultiple = 8;

// The matrices have one shape and dtype, and are not empty.
struct ActivationJob {
  Activation activation;
  ActivationInput gate;
  ActivationInput up;  // If it exists, it is in FP8 just if gate is.
  Matrix grad;         // The hidden activation's. Its data is null in forward.
  ActivationOutput outputs[kActivationResults];

  TORCHFP8_INLINE bool is_backward() const { return grad.data != nullptr; }
  // Whether measuring can tell nothing new.
  TORCHFP8_INLINE bool is_known() const {
    bool all = true;
    for (const ActivationOutput& output : outputs) {
      all = all && output.report.lines == nullptr &&
            (output.report.candidates == nullptr || output.is_known());
    }
    return all;
  }
};

// An activation and its derivative at one point. The functions below have no branch, so that
// loops over them vectorise. `Math` has a device's `decay`, exp(-|x|), and `reciprocal`.
struct Curve {
  float value;
  float slope;
};

TORCHFP8_INLINE float by_sign(float x, float if_negative, float otherwise) {
#ifdef __CUDA_ARCH__  // A GPU can predicate the instruction that makes one of the two.
  return static_cast<int32_t>(to_bits(x)) < 0 ? if_negative : otherwise;
#else
  const uint32_t negative = 0U - (to_bits(x) >> 31U);
  return from_bits((to_bits(if_negative) & negative) | (to_bits(otherwise) & ~negative));
#endif
}

// GELU and SiLU are straight past this, and a square that overflowed would make NaN.
TORCHFP8_INLINE float bounded_square(float x) {
  return from_bits(smaller(to_bits(x * x), to_bits(0x1p14F)));
}

// x * sigmoid(logit), for a logit that has x's sign and the derivative `rise`.
template <class Math>
TORCHFP8_INLINE Curve times_sigmoid(float x, float logit, float rise) {
  const float decay = Math::decay(logit);
  const float upper = Math::reciprocal(1 + decay);
  const float lower = decay * upper;
  const float open = by_sign(x, lower, upper);
  return {x * open, open + (x * (lower * upper) * rise)};
}

// What Logistic gives for SiLU, without its work on the cubic.
struct Silu {
  template <class Math>
  TORCHFP8_INLINE Curve at(float x) const {
    return times_sigmoid<Math>(x, x, 1);
  }
};

// x * sigmoid(linear * x + cubic * x^3), which is both SiLU and GELU's tanh form.
struct Logistic {
  float linear;
  float cubic;

  static TORCHFP8_INLINE Logistic of(Activation activation) {
    constexpr float kTwiceRoot = 1.5957691216F;  // 2 sqrt(2 / pi)
    return activation == Activation::kSilu ? Logistic{1, 0}
                                           : Logistic{kTwiceRoot, kTwiceRoot * 0.044715F};
  }

  template <class Math>
  TORCHFP8_INLINE Curve at(float x) const {
    const float square = bounded_square(x);
    return times_sigmoid<Math>(x, x * (linear + (cubic * square)), linear + (3 * cubic * square));
  }
};

struct SquaredRelu {
  template <class Math>
  TORCHFP8_INLINE Curve at(float x) const {
    const float positive = x < 0 ? 0.0F : x;  // NaN stays.
    return {positive * positive, positive + positive};
  }
};

// x times the normal distribution function, whose tail is Abramowitz and Stegun's formula 26.2.17.
// That is within 7.5e-8, about the error of 1 + erf in fp32.
struct Gaussian {
  template <class Math>
  TORCHFP8_INLINE Curve at(float x) const {
    return given_bell<Math>(x, Math::decay(0.5F * bounded_square(x)));
  }

  // `bell` is exp(-x^2 / 2).
  template <class Math>
  static TORCHFP8_INLINE Curve given_bell(float x, float bell) {
    const float density = 0.3989422804F * bell;
    const float t = Math::reciprocal(1 + (0.2316419F * fabsf(x)));
    const float inner = 1.781477937F + (t * (-1.821255978F + (t * 1.330274429F)));
    const float tail = density * t * (0.319381530F + (t * (-0.356563782F + (t * inner))));
    const float open = by_sign(x, tail, 1 - tail);
    return {x * open, open + (x * density)};
  }
};

}  // namespace torchfp8
