// The fused loss on the CUDA kernels, through the harness: its results, and its bytes.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cross_entropy_loss.h>

#include <catch2/catch_test_macros.hpp>

#include "harness/scheduler.h"

namespace torchfp8::test {
namespace {

using at::Tensor;

Tensor wavy(int64_t rows) {
  constexpr int64_t kFeatures = 16;
  const Tensor steps = at::arange(rows * kFeatures, at::kFloat).view({rows, kFeatures});
  return steps.square().sin().to(at::kBFloat16).requires_grad_();
}

// Checks the loss, and returns the bytes that our kernels moved for it and its gradients.
int64_t bytes_moved(const char* recipe, int64_t tokens, int64_t classes) {
  const Tensor hidden = wavy(tokens);
  const Tensor weight = wavy(classes);
  const Tensor labels = at::arange(tokens, at::kLong).flip(0);
  torch::jit::Stack stack{hidden,        weight, labels, c10::IValue(), -100, "mean",
                          c10::IValue(), recipe, 0};
  harness::traffic = {};
  c10::Dispatcher::singleton()
      .findSchemaOrThrow("torchfp8::_linear_cross_entropy", "")
      .callBoxed(stack);
  const Tensor logits = hidden.to(at::kFloat).mm(weight.to(at::kFloat).t());
  const Tensor ratio = stack[0].toTensor().div(at::cross_entropy_loss(logits, labels));
  CHECK(std::abs(ratio.item<float>() - 1) < 0.01F);
  return harness::traffic.loaded + harness::traffic.stored;
}

}  // namespace

TEST_CASE("the fused loss moves each recipe's bytes for a logit") {
  struct Cost {
    const char* recipe;
    int64_t cast;
    int64_t fp8_gemms;  // That take the logits' gradient. On CPU tensors each dequantizes it.
  };
  constexpr int64_t kKernel = 2 + 2 + 2;
  constexpr int64_t kDequantize = 1 + 4;
  constexpr int64_t kTokens = 16;
  constexpr int64_t kClasses = 128;
  for (const Cost cost :
       {Cost{"high;high;high", 0, 0}, Cost{"tensorwise", 4, 2}, Cost{"rowwise", 6, 2},
        Cost{"rowwise_with_gw_hp", 3, 1}, Cost{"blockwise", 4, 2}}) {
    CAPTURE(cost.recipe);
    const auto for_more_classes = [&](int64_t tokens) {
      return bytes_moved(cost.recipe, tokens, 2 * kClasses) -
             bytes_moved(cost.recipe, tokens, kClasses);
    };
    // What grows with the tokens alone, or the classes alone, cancels.
    CHECK(for_more_classes(2 * kTokens) - for_more_classes(kTokens) ==
          (kKernel + cost.cast + (cost.fp8_gemms * kDequantize)) * kTokens * kClasses);
  }
}

}  // namespace torchfp8::test
