// The stage of a block that normalizes its input, and casts the result without writing it.
//
// Forward measures each row, and its cast applies those statistics as it reads the input. Backward
// makes the transposed cast the same way, from the input that it needs anyway, so none is saved.
#pragma once

#include "ops/autograd/projection.h"

namespace torchfp8::ops {

// RMSNorm, or if `centered` LayerNorm, over the last dimension.
struct Norm {
  Tensor weight;  // It and the bias may be undefined.
  Tensor bias;
  double epsilon = 0;
  bool centered = false;
  at::ScalarType normalized_dtype = at::kFloat;  // As in core/normalization.h.
};

class NormStage {
 public:
  NormStage() = default;
  explicit NormStage(Norm norm) : norm_(std::move(norm)) {}

  // Gives the rowwise cast of `spec`, and if it `writes`, the values plus `residual`.
  Activations forward(const Tensor& x, const CastSpec& spec, const Tensor& delayed_amaxes,
                      bool writes, const Tensor& residual);

  // The output once more, as Projection::grad_parameters takes it.
  Fp8 recomputed(const CastSpec& spec) const;
  // Writes the input's gradient plus `grad_residual`, and those of the parameters that exist.
  Tensor backward(const Tensor& grad, const Tensor& grad_residual, c10::ArrayRef<bool> needed,
                  Tensor* of_parameters) const;

  size_t parameter_count() const {
    return size_t{norm_.weight.defined()} + size_t{norm_.bias.defined()};
  }

  template <class Archive>
  void archive(Archive& state) {
    state.held(norm_.epsilon, norm_.centered, norm_.normalized_dtype, delayed_amaxes_);
    state.saved(norm_.weight, norm_.bias, x_, statistics_, colwise_amax_);
  }

 private:
  Fp8 cast(const Scaling& scaling, bool transposes, const Tensor& amax) const;

  Norm norm_;
  Tensor x_;
  Tensor statistics_;
  Tensor colwise_amax_;
  Tensor delayed_amaxes_;
};

}  // namespace torchfp8::ops
