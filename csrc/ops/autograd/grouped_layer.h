// The experts' layer: the dense layer's casts and GEMMs, for each group of rows by itself.
//
// As there, forward keeps only the transposed cast of the input, and backward casts the weights
// again by the amaxes that forward measured.
#pragma once

#include "ops/autograd/projection.h"
#include "ops/kernels/grouped.h"

namespace torchfp8::ops {

// The right operand of a grouped GEMM.
struct RightOperand {
  Fp8 cast;
  bool needs_transposing = false;  // Each of its matrices.
};

// One call's groups, and the two stages on them.
struct Groups {
  SymInt count;
  Tensor table;
  Tensor host_table;  // Copied once, if a GPU multiplies any product expert by expert.

  // `x` is tokens, or a stack of weights.
  Operand cast(const Tensor& x, const CastSpec& spec, const Tensor& line_amaxes = {},
               int64_t least_depth = 0) const;
  Tensor multiply(const Fp8& a, const RightOperand& right, c10::SymIntArrayRef size,
                  at::ScalarType dtype, bool fast_accum) const;
  Tensor multiply(const Tensor& a, const Tensor& b, at::ScalarType dtype) const;

  bool is_traced() const { return table.key_set().has(c10::DispatchKey::Python); }
  bool is_one_gemm(const Gemm& gemm, const SymInt& depth) const;
  const Tensor& table_for_each_expert() const;

  template <class Archive>
  void archive(Archive& state) {
    state.held(count);
    state.saved(table, host_table);
  }
};

// What an operator returned for `spec`.
Operand as_operand(const CastSpec& spec, const OptionalTensor& rows,
                   const OptionalTensor& rows_scale, const OptionalTensor& columns,
                   const OptionalTensor& columns_scale);

class GroupedLayer {
 public:
  GroupedLayer() = default;
  // `weight` is [groups, out_features, in_features]. Its operand has either casts that
  // _grouped_quantize made for this recipe, or the one cast of a stored or gathered stack, as a
  // tall matrix.
  GroupedLayer(const Tensor& weight, const Operand& operand, const Recipe& recipe,
               at::ScalarType input_dtype, at::ScalarType output_dtype, NeededGradients gradients);

  bool exists() const { return exists_; }
  // Whether any of its products reads the groups' sizes on the host.
  bool waits_for_device(const Groups& groups) const;
  bool holds_casts() const { return given_.data.defined() && !quantized_.defined(); }

  CastSpec input_casts() const { return casts_for(recipe_, false, needed.weight).input; }
  bool needs_input_values() const;
  Tensor forward(const Groups& groups, const Activations& x);

  CastSpec gradient_casts() const;
  bool needs_gradient_values() const;
  // The `least_depth` of the gradient's colwise cast: Note [The spilling tile].
  int64_t gradient_depth(const Groups& groups) const;
  Activations cast_gradient(const Groups& groups, const Tensor& grad) const;
  Tensor grad_input(const Groups& groups, const Activations& grad) const;
  // It lies in memory as the weights do, which spares autograd a copy of it.
  Tensor grad_weight(const Groups& groups, const Activations& grad);

  template <class Archive>
  void archive(Archive& state, const Recipe& recipe) {
    recipe_ = recipe;
    state.held(exists_, input_dtype_, output_dtype_, weight_dtype_, out_features_, in_features_,
               lies_transposed_, weight_amaxes_, quantized_, given_.data, given_.scale,
               given_.scaling, is_given_colwise_, input_.scaling);
    state.saved(weight_, input_.data, input_.scale);
  }

  NeededGradients needed;

 private:
  bool is_stored() const { return given_.data.defined() && given_.data.dim() == 2; }
  const Tensor& weight() const { return quantized_.defined() ? quantized_ : weight_; }
  RightOperand from_stored(const Groups& groups, Scaling scaling, bool is_colwise,
                           const Tensor& after) const;
  RightOperand rowwise_weight(const Groups& groups);

  bool exists_ = false;
  Recipe recipe_;
  at::ScalarType input_dtype_{};
  at::ScalarType output_dtype_{};
  at::ScalarType weight_dtype_{};
  SymInt out_features_;
  SymInt in_features_;
  bool lies_transposed_ = false;
  // The weight, or if it came quantized, that. FSDP2 frees the memory of that and of `given_` after
  // forward, and refills it for backward.
  Tensor weight_;
  Tensor quantized_;
  Tensor weight_amaxes_;
  Fp8 reused_rowwise_;  // Only in forward.
  Fp8 given_;           // A stored stack's cast, or else the reused colwise one.
  bool is_given_colwise_ = false;
  Fp8 input_;  // The transposed cast, or for a high-precision GEMM the input itself.
};

}  // namespace torchfp8::ops
