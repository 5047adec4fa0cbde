// Trains one FP8 linear layer to imitate another, with no Python in the process.
// Usage: train_layer [recipe] [device]
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <iostream>
#include <optional>
#include <string_view>

namespace {

// As torch::linear, with FP8 GEMMs in forward and backward.
at::Tensor float8_linear(const at::Tensor& input, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias, std::string_view recipe) {
  static const auto linear = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow("torchfp8::linear", "")
                                 .typed<decltype(float8_linear)>();
  return linear.call(input, weight, bias, recipe);
}

void train(std::string_view recipe, c10::Device device) {
  constexpr int kTokens = 256;
  constexpr int kIn = 64;
  constexpr int kOut = 32;
  constexpr int kSteps = 50;
  constexpr double kLearningRate = 4.0;

  const at::Tensor input = at::randn({kTokens, kIn}, device);
  const at::Tensor target = input.mm(at::randn({kIn, kOut}, device)).add(1.0);
  const at::Tensor weight = at::zeros({kOut, kIn}, device).requires_grad_();
  const at::Tensor bias = at::zeros({kOut}, device).requires_grad_();

  for (int step = 0; step <= kSteps; ++step) {
    const at::Tensor loss = at::mse_loss(float8_linear(input, weight, bias, recipe), target);
    loss.backward();
    const c10::NoGradGuard no_grad;
    for (const at::Tensor& parameter : {weight, bias}) {
      parameter.sub_(parameter.grad(), kLearningRate);
      parameter.mutable_grad().reset();
    }
    if (step % 10 == 0) {
      std::cout << "step " << step << " loss " << loss.item<float>() << '\n';
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    train(argc > 1 ? argv[1] : "tensorwise", c10::Device(argc > 2 ? argv[2] : "cpu"));
  } catch (const c10::Error& error) {
    std::cerr << error.what_without_backtrace() << '\n';
    return 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
