// What the operators do on a GPU, on CPU tensors: the GEMM routes against the model of cuBLASLt,
// and each recipe's launches and bytes on the harness. One file, since torch's headers are slow.
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <catch2/catch_test_macros.hpp>

#include "core/recipe.h"
#include "harness/scheduler.h"
#include "ops/autograd/linear.h"
#include "ops/kernels/gemm_routes.h"
#include "ops/kernels/operators.h"
#include "support/cublaslt_model.h"
#include "support/inputs.h"

namespace torchfp8::test {
namespace {

using at::Tensor;
using cuda::Hardware;

Tensor to_tensor(Values values, at::ScalarType dtype) {
  return at::from_blob(values.elements.data(), {values.rows, values.columns})
      .to(dtype, /*non_blocking=*/false, /*copy=*/true);
}

ops::QuantizeResult quantize(const Tensor& x, std::string_view rows, ops::OptionalText columns = {},
                             const ops::OptionalTensor& amax = {}, bool extras = false) {
  return ops::quantize(x, rows, columns, amax, amax, extras, extras);
}

ops::Fp8 to_fp8(const Values& values, const Scaling& scaling) {
  const auto result = quantize(to_tensor(values, at::kFloat), to_text(scaling));
  return {.data = ops::or_undefined(std::get<0>(result)),
          .scale = ops::or_undefined(std::get<1>(result)),
          .scaling = scaling};
}

struct Warnings final : c10::WarningHandler {
  void process(const c10::Warning& warning) override { messages.push_back(warning.msg()); }
  std::vector<std::string> messages;
  c10::WarningUtils::WarningHandlerGuard guard{this};
};

// Operands from the CUDA quantize kernel, and the same ones from the reference.
struct Problem {
  Problem(std::string_view of_a, std::string_view of_b, int64_t m = 5, int64_t n = 19,
          int64_t k = 150)
      : product{.a = to_fp8(random_values(m, k), parse_scaling(of_a)),
                .b = to_fp8(random_values(n, k), parse_scaling(of_b)),
                .m = m,
                .n = n,
                .out_dtype = at::kFloat,
                .fast_accum = true},
        a(reference::quantize(random_values(m, k), product.a.scaling).dequantized()),
        b(reference::quantize(random_values(n, k), product.b.scaling).dequantized()) {}

  // Checks the result, and returns the plans that the library was given.
  // It refuses the first `refusals` of them.
  std::vector<cuda::GemmPlan> solve(const Hardware& hardware, size_t refusals = 0,
                                    at::ScalarType out_dtype = at::kFloat, bool has_bias = true) {
    CAPTURE(hardware.capability, to_text(product.a.scaling), to_text(product.b.scaling), product.m,
            product.n, out_dtype, has_bias);
    const Dtype dtype = ops::checked_dtype(out_dtype, "out_dtype");
    const Values bias = random_values(has_bias ? 1 : 0, product.n, dtype);
    product.out_dtype = out_dtype;
    product.bias = has_bias ? to_tensor(bias, out_dtype)[0] : Tensor();
    std::vector<cuda::GemmPlan> plans;
    const auto library = [&](const cuda::GemmPlan& plan) {
      plans.push_back(plan);
      const bool accepted = plans.size() > refusals;
      if (accepted) {
        CHECK(run_on_model(hardware, plan));
      }
      return accepted;
    };
    const Tensor out = ops::multiply_on(hardware, library, product);
    REQUIRE(out.sizes().vec() == std::vector{product.m, product.n});
    REQUIRE(out.is_contiguous());
    CHECK(out.scalar_type() == out_dtype);
    const Tensor floats = out.to(at::kFloat);
    const float* first = floats.const_data_ptr<float>();
    const auto exact = exact_product(a, b, product.m, product.n, bias.elements, 2e-6, dtype);
    CHECK(difference({first, first + out.numel()}, exact.values, exact.bounds) == "");
    return plans;
  }

  ops::Product product;
  Values a;
  Values b;
};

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

TEST_CASE("every pair of tiles gives the product on every architecture") {
  const Warnings silenced;
  for (const Tile of_a : kTiles) {
    for (const Tile of_b : kTiles) {
      for (const Scaling a : {Scaling{Format::kE5M2, of_a, Rounding::kE8M0},
                              Scaling{Format::kE4M3, of_a, Rounding::kNone}}) {
        const Scaling b{Format::kE4M3, of_b, a.rounding};
        Problem problem(to_text(a), to_text(b));
        for (const int capability : {80, 89, 90, 100, 120}) {
          const Hardware hardware{.capability = capability, .library = 130100};
          const bool emulated = cuda::choose_route(hardware, a, b) == cuda::Route::kEmulated;
          CHECK(problem.solve(hardware).size() == (emulated ? 0 : 1));
        }
      }
    }
  }
}

TEST_CASE("each route adds the bias and drops the padding, in every dtype") {
  const Warnings silenced;
  for (const auto [m, n] : {std::array{16, 32}, {1, 32}, {16, 5}, {131, 17}}) {
    Problem problem("e4m3/1x0/pow2", "e4m3/0x0/pow2", m, n, 33);
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
      for (const bool has_bias : {false, true}) {
        problem.solve({80, 130100}, 0, dtype, has_bias);
        const cuda::GemmPlan rescaled = problem.solve({89, 130100}, 0, dtype, has_bias).at(0);
        CHECK(rescaled.shape.d_type == Dtype::kFloat32);
        const cuda::GemmPlan native = problem.solve({90, 130100}, 0, dtype, has_bias).at(0);
        CHECK(native.shape.has_bias == (has_bias && dtype != at::kFloat));
        CHECK(native.shape.fast_accum);
      }
    }
  }
}

// The memory of warnings is the process's, so these cases have library versions of their own.
TEST_CASE("a slower route warns once, and the native one never") {
  const Warnings warnings;
  Problem rowwise("e4m3/1x0/pow2", "e4m3/1x0/pow2");
  Problem mx("e4m3/1x32/e8m0", "e4m3/1x32/e8m0");
  for (int call = 0; call < 2; ++call) {
    rowwise.solve({90, 130101});
    rowwise.solve({89, 130101});
    mx.solve({100, 130101});
    mx.solve({90, 130101});
  }
  REQUIRE(warnings.messages.size() == 2);
  CHECK(warnings.messages[0].find("sm_89") != std::string::npos);
  CHECK(warnings.messages[0].find("'cuBLASLt+rescale'") != std::string::npos);
  CHECK(warnings.messages[1].find("e4m3/1x32/e8m0") != std::string::npos);
  CHECK(warnings.messages[1].find("'emulated'") != std::string::npos);
}

TEST_CASE("a shape that the library refuses is emulated, with one warning") {
  Problem problem("e4m3/1x0/pow2", "e4m3/1x0/pow2");
  for (const int capability : {90, 89}) {
    const Warnings warnings;
    for (int call = 0; call < 2; ++call) {
      const auto plans = problem.solve({capability, 130102}, /*refusals=*/2, at::kBFloat16);
      CHECK(plans.size() == (capability == 90 ? 2 : 1));
    }
    REQUIRE(warnings.messages.size() == (capability == 90 ? 1 : 2));
    CHECK(warnings.messages.back().find("no safe algorithm") != std::string::npos);
  }
}

TEST_CASE("a refusal of row scales alone keeps the product in FP8") {
  const Warnings warnings;
  const auto plans = Problem("e4m3/1x0/pow2", "e4m3/0x0/pow2").solve({90, 130103}, /*refusals=*/1);
  REQUIRE(plans.size() == 2);
  CHECK(plans[1].shape.a_mode == cuda::ScaleMode::kScalar);
  REQUIRE(warnings.messages.size() == 1);
  CHECK(warnings.messages[0].find("'cuBLASLt+rescale'") != std::string::npos);
  for (const char* scaling : {"e4m3/0x0/none", "e4m3/1x128/pow2"}) {
    CHECK(Problem(scaling, scaling).solve({90, 130103}, /*refusals=*/1).size() == 1);
  }
}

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

TEST_CASE("a producer's report spares the cast its amax pass") {
  const Tensor x = square_matrix();
  constexpr std::string_view kScaling = "e4m3/0x0/none";
  harness::traffic = {};
  const auto [normed, statistics, amax] =
      ops::norm_forward(x, x[0], {}, 1e-5, false, at::kFloat, "tensor");
  quantize(normed, kScaling, kScaling, amax);
  check_cost({"norm, then cast", 2, 0, 4 + 4});

  harness::traffic = {};
  ops::norm_backward(x, x, x[0], statistics, false, true, false);
  // Each team writes a row of fp32 weight gradients, and at this size there is a team for each row.
  check_cost({"norm's backward", 1, 0, 6 + 4});

  harness::traffic = {};
  const auto [gated, gated_amax] = ops::swiglu_forward(x, x, "tensor");
  quantize(gated, kScaling, kScaling, gated_amax);
  check_cost({"SwiGLU, then cast", 2, 0, 6 + 4});

  harness::traffic = {};
  ops::swiglu_backward(x, x, x, "lines");
  check_cost({"SwiGLU's backward", 1, 2, 10});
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
