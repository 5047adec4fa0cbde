// Each recipe's launches and bytes on a GPU, counted on the harness with CPU tensors.
#include <ATen/ops/zeros.h>

#include <catch2/catch_test_macros.hpp>

#include "core/recipe.h"
#include "harness/scheduler.h"
#include "operators/tensors.h"
#include "ops/autograd/linear.h"
#include "ops/kernels/activation.h"

namespace torchfp8::test {
namespace {

constexpr int64_t kSide = 256;

// Bytes are per element of a square bf16 matrix.
struct Cost {
  const char* recipe;
  int64_t launches;
  int64_t clears;
  int64_t bytes;
};

// On CPU tensors each GEMM dequantizes its two operands, which a GPU would not.
void check_cost(const Cost& cost, int64_t gemms = 0) {
  CAPTURE(cost.recipe);
  const harness::Traffic used = harness::traffic;
  CHECK(used.launches - (2 * gemms) == cost.launches);
  CHECK(used.clears == cost.clears);
  CHECK(used.loaded + used.stored == (cost.bytes + (2 * gemms * (1 + 4))) * kSide * kSide);
}

Tensor square_matrix() { return to_tensor(random_values(kSide, kSide), at::kBFloat16); }

}  // namespace

TEST_CASE("quantizing to both orientations costs the fewest launches and bytes") {
  const Tensor x = square_matrix();
  for (const Cost cost : {Cost{"e4m3/0x0/none", 2, 0, 6}, Cost{"e4m3/1x0/pow2", 2, 1, 6},
                          Cost{"e4m3/1x128/pow2", 1, 0, 4}, Cost{"e4m3/128x128/pow2", 1, 0, 4},
                          Cost{"e4m3/1x32/e8m0", 1, 0, 4}}) {
    harness::traffic = {};
    quantize(x, cost.recipe, cost.recipe);
    check_cost(cost);
  }
  // With an amax supplied. The next amax and the bias gradient come from the same read.
  harness::traffic = {};
  quantize(x, "e5m2/0x0/none", "e5m2/0x0/none", at::zeros({1}), /*extras=*/true);
  check_cost({"supplied", 1, 0, 4});
}

TEST_CASE("a transposition moves two bytes an element in one launch") {
  constexpr std::string_view kScaling = "e4m3/128x128/pow2";
  const auto cast = quantize(square_matrix(), kScaling);
  harness::traffic = {};
  ops::transpose(ops::or_undefined(std::get<0>(cast)), ops::or_undefined(std::get<1>(cast)),
                 kScaling, {});
  check_cost({"transposition", 1, 0, 2});
}

TEST_CASE("a norm that is cast writes nothing in high precision") {
  const Tensor x = square_matrix();
  harness::traffic = {};
  const auto [none, statistics, amax] =
      ops::norm_forward(x, x[0], {}, 1e-5, false, at::kFloat, "tensor", false, {});
  ops::norm_quantize(x, statistics, x[0], {}, at::kFloat, "e4m3/0x0/none", false, amax, {});
  check_cost({"norm, then cast", 2, 0, 2 + 3});

  harness::traffic = {};
  ops::norm_backward(x, x, x[0], statistics, false, true, false, x);
  // Each team writes a row of fp32 weight gradients, and at this size there is a team for each row.
  check_cost({"norm's backward, with a residual", 1, 0, 8 + 4});
}

TEST_CASE("a stack is cast where it lies, and the rotary embedding is one pass") {
  const Tensor x = square_matrix();
  harness::traffic = {};
  ops::stack_quantize(x.chunk(2), "e4m3/1x0/pow2", "e4m3/1x0/pow2", {}, {}, false);
  check_cost({"stack", 4, 1, 2 + 4});

  const std::vector heads = x.view({1, kSide, -1, 32}).tensor_split({1, 2}, 2);
  const Tensor table = x.narrow(1, 0, 32).unsqueeze(0);
  harness::traffic = {};
  ops::rope_backward(ops::rope_forward(heads, table, table, {}, 0), table, table, {}, 0, {});
  check_cost({"rope, both ways", 2, 0, 4 + 4});
}

TEST_CASE("the activation and all of its casts move 7 + 9 bytes, and 4 more each way to measure") {
  const Tensor x = square_matrix();
  const auto check = [&](const char* scaling, const ops::OptionalTensor& step, int64_t launches,
                         int64_t measured, int64_t clears) {
    const std::string rows = std::string("rows=") + scaling;
    const std::string columns = std::string("columns=") + scaling;
    harness::traffic = {};
    const std::vector<Tensor> out = ops::activation_forward(x, x, "silu", rows, true, step);
    check_cost({scaling, launches, clears, 7 + measured});
    harness::traffic = {};
    const std::string both = rows + " " + columns;
    ops::activation_backward(x, out[2], out[3], out[4], out[5], "silu", false, both, both, columns,
                             step, step, step);
    check_cost({scaling, launches, 3 * clears, 9 + measured});
  };
  check("e4m3/1x128/pow2", {}, 1, 0, 0);
  check("e4m3/1x32/e8m0", {}, 1, 0, 0);
  check("e4m3/0x0/none", {}, 2, 4, 0);
  check("e4m3/1x0/pow2", {}, 2, 4, 1);
  check("e4m3/0x0/none", at::zeros({kStepSize}), 2, 4, 0);  // A history's first step.
  check("e4m3/0x0/none", at::zeros({kStepSize}).fill_(1), 2, 0, 0);
}

TEST_CASE("a layer's forward and backward cost each recipe's launches and bytes") {
  const auto train = [](std::string_view recipe, const ops::OptionalTensor& step = {},
                        const ops::OptionalTensor& pending = {}) {
    const Tensor bias = at::zeros({kSide}, at::kBFloat16).requires_grad_();
    ops::layer_linear(square_matrix().requires_grad_(), square_matrix().requires_grad_(), bias,
                      recipe, step, pending, false)
        .backward(square_matrix());
  };
  // Input and gradient cost what they do above. The weight is measured once, and cast twice.
  for (const Cost cost : {Cost{"tensorwise", 7, 0, 20}, Cost{"rowwise", 7, 3, 20},
                          Cost{"blockwise", 4, 0, 14}, Cost{"mxfp8", 4, 0, 14}}) {
    harness::traffic = {};
    train(cost.recipe);
    check_cost(cost, 3);
  }
  harness::traffic = {};
  train("rowwise_with_gw_hp");
  check_cost({"rowwise_with_gw_hp", 8, 3, 20}, 2);

  // Five of these launches move no bulk data: two keep the history, and three look for an amax in
  // it.
  Tensor history = at::zeros({4, kOperands});
  Tensor seen = at::zeros({1});
  const Tensor pending = at::zeros({kStepSize});
  for (const Cost cost : {Cost{"delayed, first step", 9, 0, 20}, Cost{"delayed", 9, 0, 14}}) {
    harness::traffic = {};
    train("tensorwise", ops::advance_history(history, seen, pending, false, 0), pending);
    check_cost(cost, 3);
  }
}

}  // namespace torchfp8::test
