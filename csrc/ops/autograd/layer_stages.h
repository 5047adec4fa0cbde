// The stages of a linear layer's forward and backward. Its own Function runs them in a row, and the
// MLP's runs those of three layers around an activation. linear.cpp defines them.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "ops/autograd/operand.h"

namespace torchfp8::ops {

// What backward needs besides the saved tensors. These go around saved-tensor hooks: each is a few
// floats or belongs to someone else, and must stay the owner's, never an offloaded copy.
struct Kept {
  std::string recipe;
  at::ScalarType compute_dtype{};
  at::ScalarType input_dtype{};
  at::ScalarType weight_dtype{};
  std::optional<at::ScalarType> bias_dtype;
  SymInt in_features;
  bool compiling = false;
  bool grad_is_cast = false;

  Tensor delayed_amaxes;
  Tensor pending;
  Tensor input_block_amax;
  Tensor weight_block_amax;

  Scaling input_scaling;
  Tensor weight_amax;
  // A weight that came quantized. FSDP2 frees these after forward, and refills them for backward.
  Tensor quantized_weight;
  Fp8 weight_cast;
  bool weight_cast_is_colwise = false;

  CastOptions options(Role role) const {
    return {.role = role, .delayed_amaxes = delayed_amaxes, .compiling = compiling};
  }

  template <class Visit>
  void for_each_field(const Visit& visit) {
    visit(recipe, compute_dtype, input_dtype, weight_dtype, bias_dtype, in_features, compiling,
          grad_is_cast, delayed_amaxes, pending, input_block_amax, weight_block_amax, input_scaling,
          weight_amax, quantized_weight, weight_cast.data, weight_cast.scale, weight_cast.scaling,
          weight_cast_is_colwise);
  }
};

// Which of a layer's gradients are needed.
struct Wanted {
  bool input = false;
  bool weight = false;
  bool bias = false;

  bool any() const { return input || weight || bias; }
};

// All that one call of a layer is given but its input. linear.h describes them.
struct LayerArguments {
  Tensor weight;
  OptionalTensor bias;
  std::string_view recipe;
  OptionalTensor delayed_amaxes;
  OptionalTensor pending;
  bool compiling = false;
  OperandParts input_parts;
  OptionalText input_scaling;
  OperandParts weight_parts;
  OptionalText weight_scaling;
  bool grad_is_cast = false;

  // By a call that is made now.
  Wanted wanted(bool input_requires_grad) const;
};

// A layer's input or its output's gradient. The values may be undefined, if it has its casts and no
// GEMM runs in high precision.
struct Activations {
  Tensor values;
  Operand operand;
  c10::SymDimVector size;
};

// The transposed cast of the input, or for a high-precision GEMM the input itself; and the weight.
enum Saved : uint8_t { kInputData, kInputScale, kWeight, kSavedOfLayer };

// A layer's forward. Construct it under the caller's autocast, and run its stages outside.
struct LayerForward {
  // Checks the arguments. Only the shape, dtype and device of `input` are read.
  LayerForward(const Tensor& input, const LayerArguments& arguments, Wanted gradients);

  // Adds what `known` lacks.
  Activations cast_input(const Tensor& input, const Operand& known) const;
  // Gives the rows, and notes in `kept` what it measured.
  Fp8 cast_weight(const Tensor& weight);
  Tensor output(const Activations& x, const Tensor& weight, const Fp8& weight_cast,
                const Tensor& bias) const;
  // Follows the casts. Stores `kept` under `key`, and appends kSavedOfLayer tensors to `saved`.
  void keep(torch::autograd::AutogradContext* context, const char* key, const Activations& x,
            const Tensor& weight, std::vector<Tensor>& saved);

  Recipe recipe;
  Wanted wanted;
  LayerCasts casts;
  Operand given_input;
  Operand given_weight;
  Kept kept;
};

// A layer's backward, from what `keep` left. Run it outside autocast.
struct LayerBackward {
  LayerBackward(torch::autograd::AutogradContext* context, const char* key,
                c10::ArrayRef<Tensor> saved, Wanted gradients);

  // What the other stages need of the output's gradient.
  CastSpec gradient_casts() const;
  bool needs_gradient_values() const;

  Activations cast_gradient(const Tensor& grad) const;
  // For delayed scaling's history, if the layer has one.
  void record_amaxes(const Activations& grad);
  // With `sum`, which is another layer's result for the same input, it adds to that in place.
  Tensor grad_input(const Activations& grad, const Tensor& sum = {}) const;
  Tensor grad_weight(const Activations& grad) const;
  Tensor grad_bias(const Activations& grad) const;

  Kept kept;
  Recipe recipe;
  Wanted wanted;
  Fp8 input;  // As it was saved.
  Tensor weight;
};

}  // namespace torchfp8::ops
