// The stage of a block that multiplies: one GEMM in forward and two in backward, for one layer or
// for a stack of layers that read one input.
//
// Note [Stacks]
// A stack's weights stay apart, and are cast into one buffer, each below the one before. So they
// share the scales whose tiles span them, as do their outputs' gradients, and their delayed amaxes
// merge by maximum. Casts that come with the layers are put together in the same order; if those
// have one scale for the tensor, the caller answers for its being the same one.
#pragma once

#include "ops/autograd/operand.h"

namespace torchfp8::ops {

struct Layer {
  Tensor weight;
  Tensor bias;
  Operand operand;  // The weight's: Note [Operands].
  // Both are undefined without delayed scaling.
  Tensor delayed_amaxes;
  Tensor pending;
};

// A projection's input or its output's gradient. The values may be undefined, if it has its casts
// and no GEMM runs in high precision.
struct Activations {
  Tensor values;
  Operand operand;
  c10::SymDimVector size;

  static Activations of(const Tensor& values, Operand operand);
};

// Which of a projection's gradients are needed.
struct NeededGradients {
  bool input = false;
  bool weight = false;
  bool bias = false;

  bool any() const { return input || weight || bias; }
};

// What all the projections of one call have in common.
struct Settings {
  Recipe recipe;
  bool compiling = false;
  // The output's gradient will be a tensor subclass that answers `quantize` with casts that it
  // holds.
  bool grad_is_cast = false;
};

// What one backward has measured, for delayed scaling's histories.
class Records {
 public:
  void add(const Tensor& pending, const Tensor& step, const std::array<Tensor, 3>& measured);
  void write() const;

 private:
  c10::SmallVector<Tensor, 3> pendings_;
  c10::SmallVector<Tensor, 3> steps_;
  std::vector<OptionalTensor> measured_;
};

class Projection {
 public:
  Projection() = default;
  // The input has `input_dtype`, and the output `output_dtype`. `delayed_amaxes` are the maxima of
  // the layers'.
  Projection(c10::ArrayRef<Layer> layers, Tensor delayed_amaxes, const Settings& settings,
             at::ScalarType input_dtype, at::ScalarType output_dtype, NeededGradients gradients);

  // [..., K] @ [N, K].mT + bias + residual. The residual may be undefined.
  Tensor forward(const Activations& x, const Tensor& residual);

  // What the other steps of backward need of the output's gradient.
  CastSpec gradient_casts() const;
  bool needs_gradient_values() const;
  Activations cast_gradient(const Tensor& grad) const;
  // `of_input` are candidates for the input's amax.
  void add_records(Records& records, const Tensor& of_input, const Activations& grad) const;
  // Plus `addend`, if that is defined.
  Tensor grad_input(const Activations& grad, const Tensor& addend) const;
  // For each layer in turn, the weight's and, if it has one, the bias's. `input` is the transposed
  // cast of the input, or for a high-precision GEMM has the input itself as its data.
  void grad_parameters(const Activations& grad, const Fp8& input, Tensor* gradients) const;

  // How many gradients that writes.
  size_t parameter_count() const { return members_.size() * (bias_dtype_ ? 2 : 1); }
  bool has_bias() const { return bias_dtype_.has_value(); }
  at::ScalarType output_dtype() const { return output_dtype_; }
  const Tensor& delayed_amaxes() const { return delayed_amaxes_; }
  // Whether its state has casts that nobody else would free, as reused ones.
  bool holds_casts() const;

  template <class Archive>
  void archive(Archive& state, const Settings& settings) {
    settings_ = settings;
    state.held(input_dtype_, output_dtype_, weight_dtype_, bias_dtype_, in_features_,
               delayed_amaxes_, weight_block_amax_, weight_amax_, casts_are_colwise_);
    state.length(members_);
    for (Member& member : members_) {
      state.held(member.out_features, member.delayed_amaxes, member.pending, member.quantized,
                 member.cast.data, member.cast.scale, member.cast.scaling);
      state.saved(member.weight);
    }
  }

  NeededGradients needed;

 private:
  // What backward needs of one layer.
  struct Member {
    SymInt out_features;
    Tensor delayed_amaxes;
    Tensor pending;
    // For the input's gradient: the weight, or if it came quantized, that and its cast. FSDP2 frees
    // the memory of those after forward, and refills it for backward.
    Tensor weight;
    Tensor quantized;
    Fp8 cast;
  };

  CastOptions options(Role role) const;
  Fp8 cast_weights(at::TensorList weights);
  Fp8 given_cast() const;
  c10::SmallVector<Tensor, 3> weights() const;
  bool folds_weight_scales() const;
  Fp8 colwise_weight(const Scaling& scaling, const Tensor& after) const;
  std::pair<Fp8, Fp8> with_folded_scales(const Tensor& grad, const Gemm& gemm) const;

  c10::ArrayRef<Layer> layers_;  // Only in forward.
  Settings settings_;
  c10::SmallVector<Member, 3> members_;
  at::ScalarType input_dtype_{};
  at::ScalarType output_dtype_{};
  at::ScalarType weight_dtype_{};
  std::optional<at::ScalarType> bias_dtype_;
  SymInt in_features_;
  Tensor delayed_amaxes_;
  Tensor weight_block_amax_;
  Tensor weight_amax_;
  bool casts_are_colwise_ = false;
};

}  // namespace torchfp8::ops
