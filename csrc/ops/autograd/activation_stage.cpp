// The activation's stage, and the Function that runs it alone, between layers that run one by one.
#include "ops/autograd/activation_stage.h"

#include "ops/autograd/saved.h"
#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

std::pair<Tensor, Tensor> halves_of(const Tensor& x) {
  const SymInt width = column_count(x.sym_sizes());
  TORCH_SYM_CHECK((width % 2).sym_eq(0), "gate and up are packed in ", width,
                  " features. That needs an even number.");
  return {x.narrow_symint(-1, 0, width / 2), x.narrow_symint(-1, width / 2, width / 2)};
}

// `reported` is an output that autograd need not know of.
struct FusedActivation : torch::autograd::Function<FusedActivation> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& first, const OptionalTensor& second,
                        ActivationStage* stage, Saving saving, const ResultSpec& forms,
                        OptionalTensor* reported) {
    const Produced hidden = stage->forward(first, or_undefined(second), {forms}, saving);
    *reported = if_defined(forms.line_amax ? hidden.line_amax : hidden.block_amax);
    StateWriter state;
    stage->archive(state);
    state.finish(context);
    return hidden.values;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    refuse_double_backward();
    StateReader state(context);
    ActivationStage stage;
    stage.archive(state);
    const auto results = stage.backward(
        grads[0], {Request{{.values = true}}, Request{{.values = stage.takes_two_tensors()}}});
    return {results[kOfGate].values, results[kOfUp].values, {}, {}, {}, {}};
  }
};

std::tuple<Tensor, OptionalTensor> fused_activation(const Tensor& gate, const OptionalTensor& up,
                                                    std::string_view activation, bool is_packed,
                                                    bool saves_fp8, std::string_view report) {
  TORCH_CHECK_VALUE(!is_packed || !is_given(up), "packed is set, and up is given. Pass None.");
  TORCH_CHECK_VALUE(report == "none" || report == "tensor" || report == "lines", "report is '",
                    report, "'. Use 'none', 'tensor' or 'lines'.");
  const bool records =
      at::GradMode::is_enabled() && (gate.requires_grad() || (is_given(up) && up->requires_grad()));
  const Saving saving = saves_fp8 ? Saving::kFp8 : Saving::kValues;
  const ResultSpec forms{
      .values = true, .block_amax = report == "tensor", .line_amax = report == "lines"};
  ActivationStage stage(activation, is_packed);
  OptionalTensor reported;
  Tensor hidden = FusedActivation::apply(gate, up, &stage, records ? saving : Saving::kNothing,
                                         forms, &reported);
  return {hidden, reported};
}

}  // namespace

Produced ActivationStage::forward(const Tensor& first, const Tensor& second, const Request& hidden,
                                  Saving saving) {
  const auto [gate, up] = is_packed_ ? halves_of(first) : std::pair(first, second);
  std::vector<Tensor> tensors = dispatch<activation_forward>(
      "torchfp8::_activation_forward", gate, if_defined(up), name_, hidden.forms.text(),
      saving == Saving::kFp8, if_defined(hidden.delayed_amaxes));
  auto next = tensors.begin();
  Produced produced = Produced::take(hidden.forms, next);
  const auto to_save = [&](const Tensor& input) {
    if (saving == Saving::kFp8 && input.defined()) {
      return Produced::take({.rows = kSavedScaling}, next).rows;
    }
    return Fp8{.data = saving == Saving::kValues ? input : Tensor()};
  };
  gate_ = to_save(gate);
  up_ = to_save(up);
  return produced;
}

std::array<Produced, kActivationResults> ActivationStage::backward(
    const Tensor& grad, const std::array<Request, kActivationResults>& requests) const {
  const auto& [gate, up, hidden] = requests;
  std::vector<Tensor> tensors = dispatch<activation_backward>(
      "torchfp8::_activation_backward", grad, gate_.data, if_defined(gate_.scale),
      if_defined(up_.data), if_defined(up_.scale), name_, is_packed_, gate.forms.text(),
      up.forms.text(), hidden.forms.text(), if_defined(gate.delayed_amaxes),
      if_defined(up.delayed_amaxes), if_defined(hidden.delayed_amaxes));
  auto next = tensors.begin();
  return {Produced::take(gate.forms, next), Produced::take(up.forms, next),
          Produced::take(hidden.forms, next)};
}

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  define_composite(library,
                   "_activation(Tensor gate, Tensor? up, str activation, bool packed, "
                   "bool saves_fp8, str report) -> (Tensor, Tensor?)",
                   TORCH_FN(fused_activation));
}

}  // namespace torchfp8::ops
