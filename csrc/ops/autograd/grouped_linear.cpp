// The experts' layer: the dense layer's casts and GEMMs, for each group of rows by itself.
//
// As there, forward keeps only the transposed cast of the input, and backward casts the weights
// again by the amaxes that forward measured.
#include <ATen/Context.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "ops/autograd/linear.h"
#include "ops/kernels/grouped_routes.h"
#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// A side of the weights, which a compiler may then take for a constant.
int64_t fixed(const SymInt& side) { return side.guard_int(__FILE__, __LINE__); }

// One call's groups, and the two stages on them.
struct Groups {
  SymInt count;
  Tensor table;
  Tensor host_table;  // Copied once, if a GPU multiplies any of the three expert by expert.

  // `x` is tokens, or a stack of weights.
  Operand cast(const Tensor& x, const CastSpec& spec, const Tensor& line_amaxes = {},
               int64_t least_depth = 0) const {
    if (!spec.any()) {
      return {};
    }
    const auto text = [](const std::optional<Scaling>& scaling) {
      return scaling ? OptionalText(to_text(*scaling)) : std::nullopt;
    };
    const auto [rows, rows_scale, columns, columns_scale] = dispatch<grouped_quantize>(
        "torchfp8::_grouped_quantize", x, x.dim() == 2 ? OptionalTensor(table) : std::nullopt,
        count, text(spec.rowwise), text(spec.colwise), if_defined(line_amaxes), least_depth);
    return {
        .rowwise = {or_undefined(rows), or_undefined(rows_scale), spec.rowwise.value_or(Scaling{})},
        .colwise = {or_undefined(columns), or_undefined(columns_scale),
                    spec.colwise.value_or(Scaling{})}};
  }

  Tensor multiply(const Fp8& a, const Fp8& b, c10::SymIntArrayRef size, at::ScalarType dtype,
                  bool fast_accum) const {
    constexpr const char* kName = "torchfp8::_grouped_scaled_mm";
    static const auto any_route = find_operator<grouped_scaled_mm>(kName);
    static const auto one_gemm = find_operator<grouped_scaled_mm>(kName, "one_gemm");
    const bool is_one = is_one_gemm({a.scaling, b.scaling},
                                    size.size() == 3 ? SymInt(kGroupPadding) : a.data.sym_size(1));
    return (is_one && is_traced() ? one_gemm : any_route)
        .call(a.data, a.scale, to_text(a.scaling), b.data, b.scale, to_text(b.scaling),
              is_one ? table : table_for_each_expert(), size, dtype, fast_accum);
  }

  Tensor multiply(const Tensor& a, const Tensor& b, at::ScalarType dtype) const {
    return dispatch<grouped_mm>("torchfp8::_grouped_mm", a.to(dtype), b.to(dtype),
                                table_for_each_expert(), count);
  }

  bool is_traced() const { return table.key_set().has(c10::DispatchKey::Python); }

  // Compiled autograd traces the backward of an eager forward, which has saved both tables.
  const Tensor& table_for_each_expert() const {
    return host_table.defined() && !is_traced() ? host_table : table;
  }

  // A graph for a GPU may be traced on a machine that has none.
  bool is_one_gemm(const Gemm& gemm, const SymInt& depth) const {
    return table.is_cuda() && at::hasCUDA() &&
           takes_one_gemm(table.device(), {gemm.a, gemm.b, fixed(count), padded(fixed(depth))});
  }

  // These two follow Note [The spilling tile].
  std::optional<Gemm> grad_input_gemm(const Recipe& recipe, const SymInt& outputs,
                                      const SymInt& inputs) const {
    std::optional<Gemm> gemm = recipe.grad_input;
    if (gemm && recipe.output && recipe.output->fast_accum && is_one_gemm(*gemm, outputs) &&
        cuda::may_take_spilling_tile(fixed(outputs), fixed(inputs))) {
      gemm->fast_accum = true;
    }
    return gemm;
  }

  int64_t depth_against_spills(const std::optional<Gemm>& grad_weight, const SymInt& outputs,
                               const SymInt& inputs) const {
    return grad_weight && is_one_gemm(*grad_weight, kGroupPadding)
               ? cuda::depth_against_spills(*grad_weight, fixed(outputs), fixed(inputs),
                                            fixed(count))
               : 0;
  }
};

struct Call {
  std::string_view recipe_text;
  Recipe recipe;
  Operand weight;
  at::ScalarType compute_dtype;
  bool wants_grad_input;
  bool wants_grad_weight;
};

Groups groups_of(const Tensor& input, const Tensor& weight, const Tensor& offsets,
                 const Call& call) {
  Groups groups{
      .count = weight.sym_size(0),
      .table = dispatch<group_table>("torchfp8::_group_table", offsets, input.sym_size(0))};
  const auto needs_host = [&](const std::optional<Gemm>& gemm, const SymInt& depth) {
    return !gemm || !groups.is_one_gemm(*gemm, depth);
  };
  // A traced operator takes tensors of one device, so in a graph each product reads the table.
  if (input.is_cuda() && !groups.is_traced() &&
      (needs_host(call.recipe.output, weight.sym_size(2)) ||
       (call.wants_grad_input && needs_host(call.recipe.grad_input, weight.sym_size(1))) ||
       (call.wants_grad_weight && needs_host(call.recipe.grad_weight, kGroupPadding)))) {
    groups.host_table = checked_on_host(groups.table, groups.count.expect_int());
  }
  return groups;
}

bool spans_axis(const std::optional<Scaling>& scaling) {
  return scaling && scaling->tile.spans_axis();
}

// The entries of the context that go around saved-tensor hooks, for the dense layer's reasons.
constexpr const char* kWeightAmaxes = "weight_amaxes";
constexpr const char* kWeightData = "weight_data";
constexpr const char* kWeightScale = "weight_scale";

Tensor take(AutogradContext* context, const char* name) {
  c10::IValue& entry = context->saved_data[name];
  Tensor tensor = or_undefined(entry.toOptional<Tensor>());
  // Autograd frees only saved tensors, and a graph may live on long after its backward.
  if (!torch::autograd::get_current_graph_task_keep_graph()) {
    entry = c10::IValue();
  }
  return tensor;
}

struct Float8GroupedLinear : torch::autograd::Function<Float8GroupedLinear> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const Tensor& offsets, const Call* call) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Groups groups = groups_of(input, weight, offsets, *call);
    const LayerCasts casts =
        casts_for(call->recipe, call->wants_grad_input, call->wants_grad_weight);
    const Operand x = groups.cast(input, casts.input);
    Fp8 w = call->weight.rowwise;
    Tensor weight_amaxes;
    if (!w.data.defined()) {
      if (spans_axis(casts.weight.rowwise) && spans_axis(casts.weight.colwise)) {
        weight_amaxes = dispatch<grouped_line_amax>("torchfp8::_grouped_line_amax", weight,
                                                    std::nullopt, groups.count);
      }
      w = groups.cast(weight, {.rowwise = casts.weight.rowwise}, weight_amaxes).rowwise;
    }

    if (call->wants_grad_input || call->wants_grad_weight) {
      const bool keeps_values = call->wants_grad_weight && !call->recipe.grad_weight;
      context->save_for_backward({keeps_values ? input.to(call->compute_dtype) : x.colwise.data,
                                  x.colwise.scale, call->wants_grad_input ? weight : Tensor(),
                                  groups.table, groups.host_table});
      auto& kept = context->saved_data;
      kept["recipe"] = std::string(call->recipe_text);
      kept["compute_dtype"] = call->compute_dtype;
      kept["input_dtype"] = input.scalar_type();
      kept["weight_dtype"] = weight.scalar_type();
      kept["groups"] = groups.count;
      kept["in_features"] = weight.sym_size(2);
      kept["lies_transposed"] = weight.sym_stride(1) == 1 && weight.sym_stride(2) != 1;
      kept[kWeightAmaxes] = if_defined(weight_amaxes);
      kept[kWeightData] = if_defined(call->weight.colwise.data);
      kept[kWeightScale] = if_defined(call->weight.colwise.scale);
    }
    const std::optional<Gemm>& gemm = call->recipe.output;
    return gemm ? groups.multiply(x.rowwise, w, {input.sym_size(0), weight.sym_size(1)},
                                  call->compute_dtype, gemm->fast_accum)
                : groups.multiply(input, weight, call->compute_dtype);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    refuse_double_backward();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    auto& kept = context->saved_data;
    const Groups groups{kept["groups"].toSymInt(), saved[3], saved[4]};
    const Recipe recipe = parse_recipe(kept["recipe"].toStringView());
    const bool wants_grad_input = context->needs_input_grad(0);
    const bool wants_grad_weight = context->needs_input_grad(1);
    // Kernels read any strides, but only these at speed. The gradient of a sum has none.
    const Tensor grad = grads[0].sym_stride(1) == 1 ? grads[0] : grads[0].contiguous();
    const SymInt inputs = kept["in_features"].toSymInt();
    const bool is_left_operand = wants_grad_weight && !kept["lies_transposed"].toBool();
    Operand g = groups.cast(
        grad, casts_for(recipe, wants_grad_input, wants_grad_weight).grad_output, {},
        is_left_operand ? groups.depth_against_spills(recipe.grad_weight, grad.sym_size(1), inputs)
                        : 0);

    variable_list result(4);
    if (wants_grad_input) {
      result[0] = grad_input(context, groups, grad, g.rowwise, saved[2],
                             groups.grad_input_gemm(recipe, grad.sym_size(1), inputs));
      g.rowwise = {};  // Freed before the weights' gradient is allocated.
    }
    if (wants_grad_weight) {
      const Fp8 input{.data = saved[0], .scale = saved[1]};
      result[1] = grad_weight(context, groups, grad, g.colwise, input, recipe.grad_weight);
    }
    return result;
  }

  static Tensor grad_input(AutogradContext* context, const Groups& groups, const Tensor& grad,
                           const Fp8& grad_rowwise, const Tensor& weight,
                           const std::optional<Gemm>& gemm) {
    auto& kept = context->saved_data;
    if (!gemm) {
      return groups.multiply(grad, weight.mT(), kept["compute_dtype"].toScalarType());
    }
    Fp8 w{take(context, kWeightData), take(context, kWeightScale), gemm->b};
    if (!w.data.defined()) {
      w = groups.cast(weight, {.colwise = gemm->b}, take(context, kWeightAmaxes)).colwise;
    }
    return groups.multiply(grad_rowwise, w, {grad.sym_size(0), weight.sym_size(2)},
                           kept["input_dtype"].toScalarType(), gemm->fast_accum);
  }

  // `input` is the transposed cast, or for a high-precision GEMM the input itself. The result lies
  // in memory as the weights do, which spares autograd a copy of it.
  static Tensor grad_weight(AutogradContext* context, const Groups& groups, const Tensor& grad,
                            const Fp8& grad_colwise, Fp8 input, const std::optional<Gemm>& gemm) {
    auto& kept = context->saved_data;
    const bool lies_transposed = kept["lies_transposed"].toBool();
    if (!gemm) {
      const at::ScalarType dtype = kept["compute_dtype"].toScalarType();
      return lies_transposed ? groups.multiply(input.data, grad, dtype).mT()
                             : groups.multiply(grad, input.data, dtype);
    }
    input.scaling = gemm->b;
    const at::ScalarType dtype = kept["weight_dtype"].toScalarType();
    const SymInt outputs = grad.sym_size(1);
    const SymInt inputs = kept["in_features"].toSymInt();
    return lies_transposed ? groups
                                 .multiply(input, grad_colwise, {groups.count, inputs, outputs},
                                           dtype, gemm->fast_accum)
                                 .mT()
                           : groups.multiply(grad_colwise, input, {groups.count, outputs, inputs},
                                             dtype, gemm->fast_accum);
  }
};

void check_arguments(const Tensor& input, const Tensor& weight, const Tensor& offsets) {
  check_layer_tensors(input, weight);
  check_same_device(offsets, "offsets", input, "the input");
  TORCH_CHECK_VALUE(input.dim() == 2 && weight.dim() == 3 && offsets.dim() == 1, "the input is ",
                    input.sym_sizes(), ", the weight ", weight.sym_sizes(), " and offsets ",
                    offsets.sym_sizes(),
                    ". They need the shapes [rows, in_features], [groups, out_features, "
                    "in_features] and [groups].");
  TORCH_SYM_CHECK(input.sym_size(1).sym_eq(weight.sym_size(2)), "the input has shape ",
                  input.sym_sizes(), " and the weight ", weight.sym_sizes(),
                  ". Their last dimensions must match; pass weight.mT if it is stored as [groups, "
                  "in_features, out_features].");
  TORCH_SYM_CHECK(offsets.sym_size(0).sym_eq(weight.sym_size(0)), "offsets has ",
                  offsets.sym_size(0), " entries and the weight ", weight.sym_size(0),
                  " groups. Pass each group's end, with no leading zero.");
  check_gemm_sides(weight.sym_sizes());
}

// `weight_parts` are casts that _grouped_quantize made for this recipe: Note [Operands].
Tensor layer_grouped_linear(const Tensor& input, const Tensor& weight, const Tensor& offsets,
                            std::string_view recipe_text, const OperandParts& weight_parts) {
  check_arguments(input, weight, offsets);
  const bool records = at::GradMode::is_enabled();
  Call call{.recipe_text = recipe_text,
            .recipe = parse_recipe(recipe_text),
            .compute_dtype = layer_output_dtype(input, weight, {}),
            .wants_grad_input = records && input.requires_grad(),
            .wants_grad_weight = records && weight.requires_grad()};
  call.weight = Operand::from_parts(
      weight_parts, casts_for(call.recipe, call.wants_grad_input, false).weight, {});
  return Float8GroupedLinear::apply(input, weight, offsets, &call);
}

Tensor grouped_linear(const Tensor& input, const Tensor& weight, const Tensor& offsets,
                      std::string_view recipe) {
  return layer_grouped_linear(input, weight, offsets, recipe, {});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  define_composite(library,
                   "grouped_linear(Tensor input, Tensor weight, Tensor offsets, "
                   "str recipe='rowwise') -> Tensor",
                   TORCH_FN(grouped_linear));
  define_composite(library,
                   "_grouped_linear(Tensor input, Tensor weight, Tensor offsets, str recipe, "
                   "Tensor?[]? weight_parts=None) -> Tensor",
                   TORCH_FN(layer_grouped_linear));
}

}  // namespace torchfp8::ops
