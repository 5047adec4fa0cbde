// Prints the activation's jobs as a fused MLP of Llama-3-8B makes them, for scripts/check_ptx.py.
// A line has the direction, the recipe, the activation, and the job's bytes in hexadecimal.
#include <cstdio>

#include "core/activation_job.h"
#include "core/recipe.h"

namespace torchfp8 {
namespace {

constexpr int64_t kTokens = 4096;
constexpr int64_t kWidth = 14336;

// It stands for every buffer: the count tells only null from not null.
alignas(16) float buffer[4];
auto* const kBytes = reinterpret_cast<uint8_t*>(buffer);
const Matrix kMatrix{buffer, Dtype::kBFloat16, kTokens, kWidth, kWidth, 1};

ActivationOutput output_of(const Scaling* rows, const Scaling* columns, bool has_values,
                           bool is_delayed) {
  ActivationOutput output{.width = kWidth,
                          .values = has_values ? buffer : nullptr,
                          .block_amax = is_delayed ? buffer : nullptr};
  for (auto [scaling, side] : {std::pair{rows, &output.rows}, {columns, &output.columns}}) {
    if (scaling == nullptr) {
      continue;
    }
    *side = {.scaling = *scaling, .data = kBytes, .scale = buffer};
    if (scaling->tile.spans_axis()) {
      side->amax = buffer;
      side->candidates = kAmaxCandidates;
      (scaling->tile.is_tensor() ? output.report.candidates : output.report.lines) = buffer;
    }
  }
  return output;
}

void print(const char* direction, std::string_view recipe, ActivationJob job) {
  for (const auto& [name, activation] : {std::pair{"silu", Activation::kSilu},
                                         {"gelu_tanh", Activation::kGeluTanh},
                                         {"gelu", Activation::kGelu}}) {
    job.activation = activation;
    std::printf("%s %.*s %s ", direction, static_cast<int>(recipe.size()), recipe.data(), name);
    for (size_t i = 0; i < sizeof job; ++i) {
      std::printf("%02x", reinterpret_cast<const uint8_t*>(&job)[i]);
    }
    std::printf("\n");
  }
}

void print_jobs(std::string_view name, const Recipe& recipe, bool is_delayed) {
  const std::optional<Gemm>& of_weight = recipe.grad_weight;
  const bool saves_fp8 = of_weight.has_value();
  const ActivationOutput saved =
      saves_fp8 ? output_of(&kSavedScaling, nullptr, false, false) : ActivationOutput{};
  print("forward", name,
        {.gate = {kMatrix},
         .up = {kMatrix},
         .grad = like(kMatrix, nullptr),
         .outputs = {saved, saved, output_of(&recipe.output->a, nullptr, false, is_delayed)}});
  const ActivationInput input{kMatrix, saves_fp8 ? buffer : nullptr};
  const ActivationOutput gradient =
      output_of(&recipe.grad_input->a, saves_fp8 ? &of_weight->a : nullptr, !saves_fp8, is_delayed);
  const ActivationOutput hidden =
      output_of(nullptr, saves_fp8 ? &of_weight->b : nullptr, !saves_fp8, false);
  print("backward", name,
        {.gate = input, .up = input, .grad = kMatrix, .outputs = {gradient, gradient, hidden}});
}

}  // namespace
}  // namespace torchfp8

int main() {
  for (const auto& [name, text] : torchfp8::kPresets) {
    torchfp8::print_jobs(name, torchfp8::parse_recipe(text), false);
    if (name == "tensorwise") {
      torchfp8::print_jobs("delayed", torchfp8::parse_recipe(text), true);
    }
  }
}
