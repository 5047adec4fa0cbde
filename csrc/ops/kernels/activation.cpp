#include "ops/kernels/activation.h"

#include <ATen/ops/zeros.h>

#include "core/recipe.h"
#include "ops/support/device.h"

namespace torchfp8::ops {
namespace {

// In delayed scaling's amaxes.
constexpr int kInput = 0;
constexpr int kGradOutput = 2;

constexpr std::array kFlags{std::pair{"values", &ResultSpec::values},
                            std::pair{"block_amax", &ResultSpec::block_amax},
                            std::pair{"column_sums", &ResultSpec::column_sums},
                            std::pair{"line_amax", &ResultSpec::line_amax}};
constexpr std::array kCasts{std::pair{std::string_view("rows="), &ResultSpec::rows},
                            std::pair{std::string_view("columns="), &ResultSpec::columns}};

bool add_word(ResultSpec& forms, std::string_view word) {
  for (const auto& [name, flag] : kFlags) {
    if (word == name) {
      forms.*flag = true;
      return true;
    }
  }
  for (const auto& [prefix, scaling] : kCasts) {
    if (word.starts_with(prefix)) {
      forms.*scaling = parse_scaling(word.substr(prefix.size()));
      return true;
    }
  }
  return word.empty();
}

Activation parse_activation(std::string_view name) {
  if (name == "silu") {
    return Activation::kSilu;
  }
  if (name == "relu2") {
    return Activation::kSquaredRelu;
  }
  TORCH_CHECK_VALUE(name == "gelu" || name == "gelu_tanh", "activation is '", name,
                    "'. Use 'silu', 'gelu', 'gelu_tanh' or 'relu2'.");
  return name == "gelu" ? Activation::kGelu : Activation::kGeluTanh;
}

// One result: its tensors, and the amaxes that it is scaled by. It is shaped like `like`, or with
// two `halves`, twice as wide.
class Result {
 public:
  Result(const ResultSpec& forms, const Tensor& like, const OptionalTensor& step = {},
         int operand = 0, int halves = 1)
      : forms_(forms),
        like_(like),
        step_(or_undefined(step)),
        operand_(operand),
        halves_(halves),
        size_(like.sym_sizes().begin(), like.sym_sizes().end()) {
    if (step_.defined()) {
      check_floats(step_, "step", like);
      check_count(step_, "step", kStepSize);
    }
    size_.back() *= halves;
    const SymInt height = row_count(size_);
    const SymInt& width = size_.back();
    const auto floats = [&](bool wanted, c10::SymIntArrayRef size) {
      return wanted ? allocate(size, at::kFloat, like) : Tensor();
    };
    out_ = {.values = forms.values ? allocate(size_, like.scalar_type(), like) : Tensor(),
            .rows = empty_cast(forms.rows, height, width),
            .columns = empty_cast(forms.columns, width, height),
            .block_amax =
                floats(forms.block_amax, {ceil_div(height, kBlock) * ceil_div(width, kBlock)}),
            .column_sums = floats(forms.column_sums, {ceil_div(height, kBlock), width}),
            .line_amax = floats(forms.line_amax, {height + width})};
  }

  // Where the kernels are to write.
  ActivationOutput output() {
    const int64_t height = row_count(size_).expect_int();
    ActivationOutput output{.width = size_.back().expect_int()};
    if (is_cast_afterwards()) {
      if (!out_.values.defined()) {
        out_.values = allocate(size_, like_.scalar_type(), like_);
      }
      output.values = writable<void>(out_.values);
      return output;
    }
    output.values = writable<void>(out_.values);
    output.rows = orientation(out_.rows, height + output.width, 0);
    output.columns = orientation(out_.columns, height + output.width, height);
    output.block_amax = writable<float>(out_.block_amax);
    output.column_sums = writable<float>(out_.column_sums);
    if (float* lines = writable<float>(out_.line_amax); lines != nullptr) {
      constexpr Scaling kByLine{.tile = {.rows = 1, .columns = 0}};
      output.rows = {.scaling = kByLine, .tile_amax = lines};
      output.columns = {.scaling = kByLine, .tile_amax = lines + height};
    }
    output.report = {.candidates = writable<float>(candidates_), .lines = writable<float>(lines_)};
    if (step_.defined()) {
      step_ = step_.contiguous();
      output.known = readable<float>(step_) + operand_;
    }
    return output;
  }

  void finish(std::vector<Tensor>& tensors) {
    if (!like_.is_meta() && is_cast_afterwards()) {
      cast_values();
    }
    out_.for_each(forms_, [&](const Tensor& tensor) { tensors.push_back(tensor); });
  }

 private:
  // The kernels take no empty matrix, and no halves that meet within a block.
  bool is_cast_afterwards() const {
    return like_.numel() == 0 || (halves_ > 1 && like_.size(-1) % kBlock != 0);
  }

  Fp8 empty_cast(const std::optional<Scaling>& scaling, const SymInt& lines,
                 const SymInt& depth) const {
    if (!scaling) {
      return {};
    }
    return {.data = allocate({padded(lines), padded(depth)}, torch_dtype(scaling->format), like_),
            .scale = allocate({scale_count(*scaling, lines, depth)}, scale_dtype(*scaling), like_),
            .scaling = *scaling};
  }

  // Its lines start at `first_line`, of the `all_lines` of both orientations.
  Orientation orientation(const Fp8& cast, int64_t all_lines, int64_t first_line) {
    Orientation side{.scaling = cast.scaling,
                     .data = writable<uint8_t>(cast.data),
                     .scale = writable<void>(cast.scale)};
    if (cast.data.defined() && cast.scaling.tile.spans_axis()) {
      const bool is_whole = cast.scaling.tile.is_tensor();
      Tensor& amax = is_whole ? candidates_ : lines_;
      if (!amax.defined()) {
        amax = allocate({is_whole ? kAmaxCandidates : all_lines}, at::kFloat, like_);
      }
      side.amax = readable<float>(amax) + (is_whole ? 0 : first_line);
      side.candidates = kAmaxCandidates;
    }
    return side;
  }

  void cast_values() {
    if (forms_.line_amax) {
      out_.line_amax = line_amax(out_.values);
    }
    if (!forms_.rows && !forms_.columns) {
      return;
    }
    const auto text = [](const std::optional<Scaling>& scaling) {
      return scaling ? OptionalText(to_text(*scaling)) : std::nullopt;
    };
    const auto amax = [&](const std::optional<Scaling>& scaling) -> OptionalTensor {
      if (!scaling || !scaling->tile.is_tensor() || !step_.defined()) {
        return std::nullopt;
      }
      if (!candidates_.defined()) {
        candidates_ = amax_candidates(out_.values, step_, operand_);
      }
      return candidates_;
    };
    out_.rows.data = out_.columns.data = Tensor();  // Their memory serves what replaces them.
    const auto [rows, rows_scale, columns, columns_scale, block_amax, column_sums] =
        quantize(out_.values, text(forms_.rows), text(forms_.columns), amax(forms_.rows),
                 amax(forms_.columns), forms_.block_amax, forms_.column_sums);
    out_.rows = {or_undefined(rows), or_undefined(rows_scale)};
    out_.columns = {or_undefined(columns), or_undefined(columns_scale)};
    out_.block_amax = or_undefined(block_amax);
    out_.column_sums = or_undefined(column_sums);
  }

  ResultSpec forms_;
  Tensor like_;
  Tensor step_;
  int operand_;
  int halves_;
  c10::SymDimVector size_;
  Produced out_;
  Tensor candidates_;
  Tensor lines_;
};

// An input as the kernels read it, and whatever copies that takes. It is shaped like `shape`.
class Input {
 public:
  Input(const OptionalTensor& data, const OptionalTensor& scale, const Tensor& shape)
      : view{.x = {.dtype = checked_dtype(shape.scalar_type(), "gate"),
                   .rows = row_count(shape.sym_sizes()).expect_int(),
                   .columns = shape.size(-1),
                   .column_stride = 1}} {
    if (is_given(scale)) {
      owner_ = packed(or_undefined(data));
      scale_ = packed(*scale);
      view.scale = readable<float>(scale_);
    } else if (is_given(data)) {
      owner_ = in_whole_vectors(data->reshape({view.x.rows, view.x.columns}));
      view.x.row_stride = owner_.stride(0);
    }
    view.x.data = readable<void>(owner_);
  }

  ActivationInput view;

 private:
  static Tensor in_whole_vectors(const Tensor& x) {
    if (x.stride(1) == 1 && (x.size(1) | x.stride(0)) % kActivationRowMultiple == 0 &&
        reinterpret_cast<uintptr_t>(x.const_data_ptr()) % 16 == 0) {
      return x;
    }
    Tensor copy = at::zeros({x.size(0), round_up(x.size(1), kActivationRowMultiple)}, x.options());
    copy.narrow(1, 0, x.size(1)).copy_(x.detach());
    return copy;
  }

  Tensor owner_;
  Tensor scale_;
};

void check_leading(const Tensor& x, const char* name) {
  checked_dtype(x.scalar_type(), name);
  TORCH_CHECK_VALUE(x.dim() > 0, name, " is a scalar. It needs the shape [..., features].");
}

void check_input(const Tensor& input, const OptionalTensor& scale, const char* name,
                 const Tensor& x, const char* x_name) {
  if (!is_given(scale)) {
    check_alike(input, name, x, x_name);
    return;
  }
  check_same_device(input, name, x, x_name);
  Fp8{.data = input, .scale = *scale, .scaling = kSavedScaling}.check(name);
  TORCH_SYM_CHECK(input.sym_size(0).sym_eq(padded(row_count(x.sym_sizes()))) &
                      input.sym_size(1).sym_eq(padded(column_count(x.sym_sizes()))),
                  name, " is ", input.sym_sizes(), " and ", x_name, " is ", x.sym_sizes(),
                  ". Pass what forward saved.");
}

void run(const Kernels& kernels, const ActivationJob& job) {
  if (job.gate.x.rows == 0 || job.gate.x.columns == 0) {
    return;
  }
  if (std::ranges::any_of(job.outputs, &ActivationOutput::is_measured)) {
    kernels.measure_activation(job);
  }
  kernels.activate(job);
}

}  // namespace

ResultSpec ResultSpec::parse(std::string_view text) {
  ResultSpec forms;
  while (!text.empty()) {
    const std::string_view word = text.substr(0, text.find(' '));
    TORCH_CHECK_VALUE(add_word(forms, word), "unknown form '", word, "'. Use values, ",
                      "rows=<scaling>, columns=<scaling>, block_amax, column_sums or line_amax.");
    text.remove_prefix(std::min(text.size(), word.size() + 1));
  }
  TORCH_CHECK_VALUE(!forms.line_amax || !(forms.rows || forms.columns),
                    "line_amax is asked for beside a cast. Ask for one or the other.");
  return forms;
}

std::string ResultSpec::text() const {
  std::string words;
  for (const auto& [prefix, scaling] : kCasts) {
    if (const std::optional<Scaling>& cast = this->*scaling) {
      words.append(prefix).append(to_text(*cast)).append(" ");
    }
  }
  for (const auto& [name, flag] : kFlags) {
    if (this->*flag) {
      words.append(name).append(" ");
    }
  }
  return words.substr(0, words.size() - 1);
}

Produced Produced::take(const ResultSpec& forms, std::vector<Tensor>::iterator& next) {
  Produced produced{.rows = {.scaling = forms.rows.value_or(Scaling{})},
                    .columns = {.scaling = forms.columns.value_or(Scaling{})}};
  produced.for_each(forms, [&](Tensor& tensor) { tensor = std::move(*next++); });
  return produced;
}

std::vector<Tensor> activation_forward(const Tensor& gate, const OptionalTensor& up,
                                       std::string_view activation, std::string_view hidden_forms,
                                       bool saves, const OptionalTensor& step) {
  check_leading(gate, "gate");
  if (is_given(up)) {
    check_alike(*up, "up", gate, "gate");
  }
  const Activation function = parse_activation(activation);
  const ResultSpec saved = saves ? ResultSpec{.rows = kSavedScaling} : ResultSpec{};
  Result hidden(ResultSpec::parse(hidden_forms), gate, step, kInput);
  Result saved_gate(saved, gate);
  Result saved_up(is_given(up) ? saved : ResultSpec{}, gate);
  on_device(gate.device(), [&](const Kernels& kernels) {
    const Input gated(gate, {}, gate);
    const Input lifted(up, {}, gate);
    run(kernels, {.activation = function,
                  .gate = gated.view,
                  .up = lifted.view,
                  .grad = like(gated.view.x, nullptr),
                  .outputs = {saved_gate.output(), saved_up.output(), hidden.output()}});
  });
  std::vector<Tensor> tensors;
  for (Result* result : {&hidden, &saved_gate, &saved_up}) {
    result->finish(tensors);
  }
  return tensors;
}

std::vector<Tensor> activation_backward(const Tensor& grad, const Tensor& gate,
                                        const OptionalTensor& gate_scale, const OptionalTensor& up,
                                        const OptionalTensor& up_scale, std::string_view activation,
                                        bool is_packed, std::string_view gate_forms,
                                        std::string_view up_forms, std::string_view hidden_forms,
                                        const OptionalTensor& gate_step,
                                        const OptionalTensor& up_step,
                                        const OptionalTensor& hidden_step) {
  check_leading(grad, "grad");
  check_input(gate, gate_scale, "gate", grad, "grad");
  TORCH_CHECK_VALUE(is_given(up_scale) == (is_given(up) && is_given(gate_scale)),
                    "only one of gate and up has a scale. Pass both in FP8, or neither.");
  if (is_given(up)) {
    check_input(*up, up_scale, "up", grad, "grad");
  }
  TORCH_CHECK_VALUE(is_given(up) || !is_packed, "packed is set, and there is no up. Pass one.");
  TORCH_CHECK_VALUE(up_forms.empty() || (is_given(up) && !is_packed),
                    "grad_up has forms, and is absent or a half of grad_gate. Pass ''.");
  const ResultSpec forms = ResultSpec::parse(gate_forms);
  TORCH_CHECK_VALUE(
      !is_packed || forms.rows || forms.columns || !(forms.block_amax || forms.column_sums),
      "a packed gradient has block_amax and column_sums only beside a cast. Add one.");
  const Activation function = parse_activation(activation);
  Result grad_gate(forms, grad, gate_step, kGradOutput, is_packed ? 2 : 1);
  Result grad_up(ResultSpec::parse(up_forms), grad, up_step, kGradOutput);
  Result hidden(ResultSpec::parse(hidden_forms), grad, hidden_step, kInput);
  on_device(grad.device(), [&](const Kernels& kernels) {
    const Input incoming(grad, {}, grad);
    const Input gated(gate, gate_scale, grad);
    const Input lifted(up, up_scale, grad);
    ActivationJob job{.activation = function,
                      .gate = gated.view,
                      .up = lifted.view,
                      .grad = incoming.view.x,
                      .outputs = {grad_gate.output(), grad_up.output(), hidden.output()}};
    if (is_packed) {
      job.outputs[kOfUp] = job.outputs[kOfGate];
      job.outputs[kOfUp].first_column = grad.size(-1);
    }
    run(kernels, job);
  });
  std::vector<Tensor> tensors;
  for (Result* result : {&grad_gate, &grad_up, &hidden}) {
    result->finish(tensors);
  }
  return tensors;
}

}  // namespace torchfp8::ops
