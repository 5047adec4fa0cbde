// The weight is cast again in backward, so no copy of it is kept. Its amax is, which spares a
// second reading.
#include "ops/autograd/projection.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/mm.h>

#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

using Tensors = c10::SmallVector<Tensor, 3>;

Tensor as_matrix(const Tensor& x, at::ScalarType dtype) {
  return x.reshape_symint({row_count(x.sym_sizes()), column_count(x.sym_sizes())}).to(dtype);
}

c10::SymDimVector with_features(c10::SymIntArrayRef like, const SymInt& features) {
  c10::SymDimVector size(like.begin(), like.end());
  size.back() = features;
  return size;
}

Tensor stacked(at::TensorList parts) { return parts.size() == 1 ? parts[0] : at::cat(parts); }

// The casts that `items` have, as one: Note [Stacks]. Scales lie by rows in each layout that gets
// here. An item with none adds nothing, so a reused cast of a whole stack comes with its first
// layer.
template <class Items, class CastOf>
Fp8 stacked_casts(const Items& items, const CastOf& cast_of) {
  const Fp8& first = cast_of(items[0]);
  if (items.size() == 1 || !cast_of(items[1]).data.defined()) {
    return first;
  }
  Tensors data;
  Tensors scales;
  for (const auto& item : items) {
    const Fp8& cast = cast_of(item);
    TORCH_CHECK_VALUE(cast.data.defined() && cast.scaling == first.scaling &&
                          cast.scaling.tile != (Tile{.rows = 1, .columns = kBlock}),
                      "the casts of a stack's weights cannot be put together. Run them apart.");
    data.push_back(cast.data.scalar_type() == at::kByte ? cast.data : cast.data.view(at::kByte));
    scales.push_back(cast.scale);
  }
  return {.data = at::cat(data),
          .scale = first.scaling.tile.is_tensor() ? first.scale : at::cat(scales),
          .scaling = first.scaling};
}

// Whether the input's gradient can do with these bytes, and so needs no cast of the weight.
bool serves_backward(const Fp8& weight) {
  return weight.data.defined() &&
         (transposes_exactly(weight) || weight.scaling.tile.is_row() || weight.scaling.is_mx());
}

// Whether a GEMM can take `addend` as what it accumulates to.
bool can_accumulate(const Tensor& addend, at::ScalarType dtype) {
  return addend.defined() && c10::promoteTypes(addend.scalar_type(), dtype) == addend.scalar_type();
}

Tensor plus(const Tensor& addend, const Tensor& product) {
  return addend.defined() ? addend + product : product;
}

}  // namespace

Activations Activations::of(const Tensor& values, Operand operand) {
  return {values, std::move(operand), {values.sym_sizes().begin(), values.sym_sizes().end()}};
}

void Records::add(const Tensor& pending, const Tensor& step,
                  const std::array<Tensor, 3>& measured) {
  pendings_.push_back(pending);
  steps_.push_back(step);
  for (const Tensor& amax : measured) {
    measured_.push_back(if_defined(amax));
  }
}

void Records::write() const {
  if (!pendings_.empty()) {
    dispatch<record_amaxes>("torchfp8::_record_amaxes", at::TensorList(pendings_),
                            at::TensorList(steps_), c10::List<OptionalTensor>(measured_));
  }
}

Projection::Projection(c10::ArrayRef<Layer> layers, Tensor delayed_amaxes, const Settings& settings,
                       at::ScalarType input_dtype, at::ScalarType output_dtype,
                       NeededGradients gradients)
    : needed(gradients),
      layers_(layers),
      settings_(settings),
      input_dtype_(input_dtype),
      output_dtype_(output_dtype),
      weight_dtype_(layers[0].weight.scalar_type()),
      bias_dtype_(dtype_if_given(layers[0].bias)),
      in_features_(layers[0].weight.sym_size(1)),
      delayed_amaxes_(std::move(delayed_amaxes)) {
  const bool takes_casts = needed.input && settings.recipe.grad_input;
  casts_are_colwise_ = takes_casts && layers[0].operand.colwise.data.defined();
  for (const Layer& layer : layers) {
    Member& member = members_.emplace_back(Member{.out_features = layer.weight.sym_size(0),
                                                  .delayed_amaxes = layer.delayed_amaxes,
                                                  .pending = layer.pending});
    if (needed.input) {
      const bool is_quantized =
          layer.operand.has_casts() && layer.weight.key_set().has(c10::DispatchKey::Python);
      (is_quantized ? member.quantized : member.weight) = layer.weight;
    }
    if (takes_casts) {
      member.cast = casts_are_colwise_ ? layer.operand.colwise : layer.operand.rowwise;
    }
  }
}

CastOptions Projection::options(Role role) const {
  return {.role = role, .delayed_amaxes = delayed_amaxes_, .compiling = settings_.compiling};
}

Fp8 Projection::cast_weights(at::TensorList weights) {
  Operand given = layers_[0].operand;
  given.rowwise = stacked_casts(
      layers_, [](const Layer& layer) -> const Fp8& { return layer.operand.rowwise; });
  const CastSpec spec = casts_for(settings_.recipe, needed.input, false).weight;
  const CastSpec measured = serves_backward(given.rowwise) ? CastSpec{} : spec;
  const Operand w =
      with_casts(weights, with_amaxes(weights, given, measured, options(Role::kWeight)),
                 {.rowwise = spec.rowwise}, options(Role::kWeight));
  weight_block_amax_ = w.block_amax;
  weight_amax_ = w.colwise_amax;
  return w.rowwise;
}

Tensor Projection::forward(const Activations& x, const Tensor& residual) {
  Tensors weights;
  Tensors biases;
  SymInt features = 0;
  for (const Layer& layer : layers_) {
    weights.push_back(layer.weight);
    biases.push_back(layer.bias);
    features += layer.weight.sym_size(0);
  }
  const Fp8 w = cast_weights(weights);
  const Tensor bias = has_bias() ? stacked(biases) : Tensor();
  const c10::SymDimVector size = with_features(x.size, features);
  const std::optional<Gemm>& gemm = settings_.recipe.output;
  if (!gemm) {
    const Tensor a = as_matrix(x.values, output_dtype_);
    const Tensor b = stacked(weights).to(output_dtype_).t();
    const Tensor product = has_bias() ? at::addmm(bias.to(output_dtype_), a, b) : at::mm(a, b);
    return plus(residual, at::_unsafe_view_symint(product, size));
  }
  if (!has_bias() && can_accumulate(residual, output_dtype_)) {
    return multiply_onto(residual, x.operand.rowwise, w, gemm->fast_accum);
  }
  return plus(residual,
              multiply(x.operand.rowwise, w, size, bias, output_dtype_, gemm->fast_accum));
}

bool Projection::holds_casts() const {
  return members_[0].cast.data.defined() && !members_[0].quantized.defined();
}

Fp8 Projection::given_cast() const {
  return stacked_casts(members_, [](const Member& member) -> const Fp8& { return member.cast; });
}

Tensors Projection::weights() const {
  Tensors result;
  for (const Member& member : members_) {
    result.push_back(member.quantized.defined() ? member.quantized : member.weight);
  }
  return result;
}

bool Projection::folds_weight_scales() const {
  const Fp8& cast = members_[0].cast;
  return cast.data.defined() && !casts_are_colwise_ && cast.scaling.tile.is_row();
}

CastSpec Projection::gradient_casts() const {
  return casts_for(settings_.recipe, needed.input && !folds_weight_scales(), needed.weight)
      .grad_output;
}

bool Projection::needs_gradient_values() const {
  const CastSpec spec = gradient_casts();
  return (needed.input && !spec.rowwise) || (needed.weight && !spec.colwise) ||
         (needed.bias && !spec.any());
}

Activations Projection::cast_gradient(const Tensor& grad) const {
  CastOptions of_gradient = options(Role::kGradOutput);
  of_gradient.column_sums = needed.bias;
  return Activations::of(grad, settings_.grad_is_cast
                                   ? with_casts(grad, {}, gradient_casts(), of_gradient)
                                   : cast_operand(grad, {}, gradient_casts(), of_gradient));
}

void Projection::add_records(Records& records, const Tensor& of_input,
                             const Activations& grad) const {
  for (const Member& member : members_) {
    if (member.pending.defined()) {
      records.add(member.pending, member.delayed_amaxes,
                  {of_input, weight_block_amax_, grad.operand.block_amax});
    }
  }
}

// The operands of grad @ weight, for a weight that exists only with a scale for each row. Those
// scales run along this GEMM's K, where no GEMM takes them, so they move to the gradient's columns.
std::pair<Fp8, Fp8> Projection::with_folded_scales(const Tensor& grad, const Gemm& gemm) const {
  const Fp8 weight = given_cast();
  // Scales near 1e-4 would take a small gradient under the least amax that a cast scales by.
  constexpr double kLift = 0x1p16;
  // Powers of two multiply bf16 exactly, which halves the bytes of the product.
  const bool is_exact =
      weight.scaling.rounding != Rounding::kNone && grad.scalar_type() == at::kBFloat16;
  const Tensor factors = weight.scale.narrow_symint(0, 0, grad.sym_size(-1)) * kLift;
  const Tensor folded = grad * (is_exact ? factors.to(at::kBFloat16) : factors);
  const Operand g = cast_operand(folded, {}, {.rowwise = gemm.a}, {.role = Role::kGradOutput});
  const Fp8 unscaled{.data = weight.data,
                     .scale = weight.scale.new_full({1}, 1 / kLift),
                     .scaling = {.format = weight.scaling.format, .rounding = Rounding::kPow2}};
  return {g.rowwise, transposed(unscaled, g.rowwise.data)};
}

Fp8 Projection::colwise_weight(const Scaling& scaling, const Tensor& after) const {
  if (casts_are_colwise_) {
    return members_[0].cast;
  }
  if (serves_backward(members_[0].cast)) {  // For MX, see Note [Transposing MX].
    return transposed(given_cast(), after);
  }
  return with_casts(weights(), {.colwise_amax = weight_amax_}, {.colwise = scaling},
                    {.role = Role::kWeight})
      .colwise;
}

Tensor Projection::grad_input(const Activations& grad, const Tensor& addend) const {
  const c10::SymDimVector size = with_features(grad.size, in_features_);
  const std::optional<Gemm>& gemm = settings_.recipe.grad_input;
  if (!gemm) {
    const Tensor product =
        at::mm(as_matrix(grad.values, output_dtype_), stacked(weights()).to(output_dtype_));
    return plus(addend, product.view_symint(size));
  }
  const Fp8& rows = grad.operand.rowwise;
  const auto [g, w] = folds_weight_scales() ? with_folded_scales(grad.values, *gemm)
                                            : std::pair(rows, colwise_weight(gemm->b, rows.data));
  return addend.defined() ? multiply_onto(addend, g, w, gemm->fast_accum)
                          : multiply(g, w, size, {}, input_dtype_, gemm->fast_accum);
}

void Projection::grad_parameters(const Activations& grad, const Fp8& input,
                                 Tensor* gradients) const {
  const std::optional<Gemm>& gemm = settings_.recipe.grad_weight;
  Tensor of_weights;
  if (needed.weight) {
    of_weights = gemm ? multiply(grad.operand.colwise, input, {grad.size.back(), in_features_}, {},
                                 weight_dtype_, gemm->fast_accum)
                      : at::mm(as_matrix(grad.values, output_dtype_).t(),
                               as_matrix(input.data, output_dtype_));
  }
  Tensor of_biases;
  if (needed.bias) {
    const Tensor& sums = grad.operand.column_sums;
    const Tensor terms = sums.defined() ? sums : as_matrix(grad.values, grad.values.scalar_type());
    of_biases = in_dtype(terms.sum(0, false, at::kFloat), bias_dtype_);
  }
  SymInt first = 0;
  for (const Member& member : members_) {
    const auto own = [&](const Tensor& whole) {
      const bool is_divided = whole.defined() && members_.size() > 1;
      return is_divided ? whole.narrow_symint(0, first, member.out_features) : whole;
    };
    *gradients++ = own(of_weights);
    if (has_bias()) {
      *gradients++ = own(of_biases);
    }
    first += member.out_features;
  }
}

}  // namespace torchfp8::ops
