// The GEMM routes of a GPU, on CPU tensors, against the model of cuBLASLt.
#include <catch2/catch_test_macros.hpp>

#include "core/recipe.h"
#include "operators/tensors.h"
#include "ops/kernels/gemm_routes.h"
#include "ops/support/device.h"
#include "ops/support/queries.h"
#include "support/cublaslt_model.h"

namespace torchfp8::test {
namespace {

using cuda::Hardware;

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

  void ask_for(at::ScalarType out_dtype, bool has_bias) {
    bias = random_values(has_bias ? 1 : 0, product.n, ops::checked_dtype(out_dtype, "out_dtype"));
    product.out_dtype = out_dtype;
    product.bias = has_bias ? to_tensor(bias, out_dtype)[0] : Tensor();
  }

  // Checks the result, and returns the plans that the library was given.
  // It refuses the first `refusals` of them.
  std::vector<cuda::GemmPlan> solve(const Hardware& hardware, size_t refusals = 0,
                                    at::ScalarType out_dtype = at::kFloat, bool has_bias = true) {
    CAPTURE(hardware.capability, to_text(product.a.scaling), to_text(product.b.scaling), product.m,
            product.n, out_dtype, has_bias);
    ask_for(out_dtype, has_bias);
    std::vector<cuda::GemmPlan> plans;
    const auto library = [&](const cuda::GemmPlan& plan) {
      plans.push_back(plan);
      const bool accepted = plans.size() > refusals;
      if (accepted) {
        CHECK(run_on_model(hardware, plan));
      }
      return accepted;
    };
    cuda::ModeVerdicts verdicts;
    std::ranges::fill(verdicts, cuda::Verdict::kRight);
    check(ops::multiply_on({hardware, library, &verdicts, [] { return false; }}, product));
    return plans;
  }

  void check(const Tensor& out) const {
    const Dtype dtype = ops::checked_dtype(product.out_dtype, "out_dtype");
    REQUIRE(out.sizes().vec() == std::vector{product.m, product.n});
    REQUIRE(out.is_contiguous());
    CHECK(out.scalar_type() == product.out_dtype);
    const Tensor floats = out.to(at::kFloat);
    const float* first = floats.const_data_ptr<float>();
    const auto exact = exact_product(a, b, product.m, product.n, bias.elements, 2e-6, dtype);
    CHECK(difference({first, first + out.numel()}, exact.values, exact.bounds) == "");
  }

  ops::Product product;
  Values a;
  Values b;
  Values bias;
};

// A device whose cuBLASLt is the model, after `fault` has changed the plan or refused it.
struct FaultyDevice {
  void solve(Problem& problem) {
    problem.ask_for(at::kBFloat16, true);
    const auto library = [&](cuda::GemmPlan plan) {
      ++calls;
      return fault(plan) && run_on_model(hardware, plan);
    };
    problem.check(ops::multiply_on({hardware, library, &verdicts, [&] { return capturing; }},
                                   problem.product));
  }

  cuda::Route route(const Problem& problem) const {
    return cuda::trusted_route(hardware, verdicts, problem.product.a.scaling,
                               problem.product.b.scaling);
  }

  Hardware hardware;
  bool (*fault)(cuda::GemmPlan&) = [](cuda::GemmPlan& /*plan*/) { return true; };
  cuda::ModeVerdicts verdicts;
  bool capturing = false;
  int calls = 0;
};

// Reads A's scales with each one's neighbour in its place.
template <class Scale>
bool swap_neighbouring_scales(cuda::GemmPlan& plan, int64_t count) {
  static std::vector<Scale> swapped;
  if (plan.a_scale != nullptr) {
    swapped.resize(count);
    for (int64_t i = 0; i < count; ++i) {
      swapped[i] = static_cast<const Scale*>(plan.a_scale)[i ^ 1];
    }
    plan.a_scale = swapped.data();
  }
  return true;
}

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

TEST_CASE("a mode is checked once, at its first use outside a capture") {
  const Warnings warnings;
  Problem problem("e5m2/1x128/none", "e4m3/128x128/none");
  FaultyDevice device{.hardware = {90, 130104}, .capturing = true};
  device.solve(problem);
  CHECK(device.calls == 1);
  device.capturing = false;
  device.solve(problem);
  CHECK(device.calls == 1 + 2);
  device.solve(problem);
  CHECK(device.calls == 1 + 2 + 1);
  CHECK(device.route(problem) == cuda::Route::kNative);
  CHECK(warnings.messages.empty());
}

TEST_CASE("a right library passes the check of every preset's mode") {
  const Warnings silenced;
  for (const auto& [scaling, capability] : {std::pair{"e4m3/0x0/none", 90},
                                            {"e4m3/1x0/pow2", 90},
                                            {"e4m3/1x0/pow2", 89},
                                            {"e4m3/1x128/pow2", 90},
                                            {"e4m3/1x32/e8m0", 100}}) {
    CAPTURE(scaling, capability);
    Problem problem(scaling, scaling);
    FaultyDevice device{.hardware = {capability, 130105}};
    const cuda::Route before = device.route(problem);
    device.solve(problem);
    CHECK(device.calls == 2);
    CHECK(device.route(problem) == before);
  }
}

TEST_CASE("a mode that the library gets wrong takes the slower route, with one warning") {
  using cuda::GemmPlan;
  using cuda::Route;
  struct Case {
    const char* a;
    const char* b;
    int capability;
    bool (*fault)(GemmPlan&);
    Route route;
  };
  const std::vector<Case> cases{
      {"e4m3/0x0/none", "e4m3/0x0/none", 90,
       [](GemmPlan& plan) {
         plan.b_scale = nullptr;
         return true;
       },
       Route::kEmulated},
      {"e4m3/1x0/pow2", "e4m3/1x0/pow2", 90,
       [](GemmPlan& plan) { return swap_neighbouring_scales<float>(plan, plan.shape.m); },
       Route::kRescaled},
      {"e4m3/1x0/pow2", "e4m3/0x0/pow2", 90,
       [](GemmPlan& plan) {
         plan.shape.has_bias = false;
         return true;
       },
       Route::kRescaled},
      {"e4m3/1x0/none", "e4m3/1x0/none", 90,
       [](GemmPlan& plan) {
         plan.shape.a_format = Format::kE5M2;
         return true;
       },
       Route::kEmulated},
      {"e4m3/1x128/pow2", "e4m3/128x128/pow2", 90,
       [](GemmPlan& plan) { return swap_neighbouring_scales<float>(plan, 16); }, Route::kEmulated},
      {"e4m3/1x32/e8m0", "e4m3/1x32/e8m0", 100,
       [](GemmPlan& plan) { return swap_neighbouring_scales<uint8_t>(plan, 5120); },
       Route::kEmulated}};
  for (const Case& each : cases) {
    CAPTURE(each.a, each.b);
    const Warnings warnings;
    Problem problem(each.a, each.b);
    FaultyDevice device{.hardware = {each.capability, 130106}, .fault = each.fault};
    device.solve(problem);
    const int first_calls = device.calls;
    device.solve(problem);
    CHECK(device.calls - first_calls == (each.route == Route::kEmulated ? 0 : 1));
    CHECK(device.route(problem) == each.route);
    REQUIRE(warnings.messages.size() == 1);
    CHECK(warnings.messages[0].find("wrong result") != std::string::npos);
    CHECK(warnings.messages[0].find(cuda::route_name(each.route)) != std::string::npos);
  }
}

TEST_CASE("a mode that cannot be checked is not used") {
  const Warnings warnings;
  Problem problem("e4m3/0x0/none", "e4m3/0x0/none");
  FaultyDevice device{.hardware = {90, 130107},
                      .fault = [](cuda::GemmPlan& plan) { return plan.shape.m < 100; }};
  device.solve(problem);
  CHECK(device.calls == 2);  // Both test products, and not the real one.
  REQUIRE(warnings.messages.size() == 1);
  CHECK(warnings.messages[0].find("refused every test product") != std::string::npos);
}

TEST_CASE("the route that summary reports leaves out a wrong mode") {
  constexpr std::string_view kScaling = "e4m3/0x0/none";
  auto& verdict = ops::verdicts_of({c10::kCUDA, 0})[cuda::mode_of(cuda::Route::kNative, {}, {})];
  CHECK(ops::route("cuda:0", kScaling, kScaling) == "cuBLASLt");
  verdict = cuda::Verdict::kWrong;
  CHECK(ops::route("cuda:0", kScaling, kScaling) == "emulated");
  verdict = cuda::Verdict::kUnchecked;
}

TEST_CASE("an emulated product in bf16 adds the bias and drops the padding") {
  for (const auto [m, n] : {std::array{16, 32}, {5, 24}, {131, 17}}) {
    Problem problem("e4m3/1x32/e8m0", "e4m3/1x32/e8m0", m, n, 33);
    for (const bool has_bias : {false, true}) {
      CAPTURE(m, n, has_bias);
      problem.ask_for(at::kBFloat16, has_bias);
      problem.check(ops::multiply_dequantized(problem.product, /*has_bf16_gemm=*/true));
    }
  }
}

TEST_CASE("a product is added in the GEMM where that is native and right, and else after it") {
  constexpr Hardware kHopper{.capability = 90, .library = 130100};
  enum class Library : uint8_t { kRight, kRefusesBeta, kIgnoresBeta };
  // Returns whether the last plan that ran accumulated.
  const auto add = [](const Hardware& hardware, const char* scaling, int64_t m, Library kind) {
    CAPTURE(hardware.capability, scaling, m, kind);
    Problem problem(scaling, scaling, m, 32);
    problem.ask_for(at::kFloat, true);
    const Tensor addend = problem.product.bias.expand({m, 32}).contiguous();
    const Tensor sum = addend.new_zeros(addend.sizes());
    ops::Product product = problem.product;
    product.bias = Tensor();
    bool accumulated = false;
    const auto library = [&](cuda::GemmPlan plan) {
      if (plan.shape.accumulates && kind == Library::kRefusesBeta) {
        return false;
      }
      accumulated = plan.shape.accumulates;
      plan.shape.accumulates = accumulated && kind == Library::kRight;
      return run_on_model(hardware, plan);
    };
    cuda::ModeVerdicts verdicts{};
    ops::add_on({hardware, library, &verdicts, [] { return false; }}, product, addend, sum);
    problem.check(sum);
    ops::add_on({hardware, library, &verdicts, [] { return false; }}, product, addend, addend);
    problem.check(addend);
    return accumulated;
  };
  const Warnings warnings;
  for (const char* scaling : {"e4m3/0x0/none", "e4m3/1x0/pow2", "e4m3/1x128/pow2"}) {
    CHECK(add(kHopper, scaling, 16, Library::kRight));
  }
  CHECK_FALSE(add(kHopper, "e4m3/0x0/none", 5, Library::kRight));
  CHECK(warnings.messages.empty());
  CHECK_FALSE(add(kHopper, "e4m3/0x0/none", 16, Library::kRefusesBeta));
  CHECK_FALSE(add(kHopper, "e4m3/0x0/none", 16, Library::kIgnoresBeta));
  CHECK(warnings.messages.size() == 2);
  // The rescaled route, and the emulated one.
  CHECK_FALSE(add({.capability = 89, .library = 130099}, "e4m3/1x0/pow2", 16, Library::kRight));
  CHECK_FALSE(add({.capability = 89, .library = 130099}, "e4m3/1x32/e8m0", 16, Library::kRight));
}

}  // namespace torchfp8::test
