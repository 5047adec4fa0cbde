// Plans against A B^T: on the host through a model of cuBLASLt, and on a GPU through the library.
#include <catch2/catch_test_macros.hpp>
#include <stdexcept>

#include "core/recipe.h"
#include "support/cublaslt_model.h"
#include "support/inputs.h"

namespace torchfp8::test {
namespace {

using cuda::Hardware;
using cuda::Route;

constexpr Hardware kHopper{.capability = 90, .library = 130100};

struct Operand {
  Operand(const Backend& backend, int64_t lines, int64_t depth, std::string_view scaling)
      : fp8(reference::quantize(random_values(lines, depth), parse_scaling(scaling))),
        data(backend, fp8.data),
        scale(backend, fp8.scale),
        view{data.data(), scale.data(), fp8.scaling, {lines, depth}} {}

  reference::Fp8Matrix fp8;
  Buffer<uint8_t> data;
  Buffer<uint8_t> scale;
  Quantized view;
};

// A refusal or an error fails the test, which goes on: one run names every shape that fails.
bool accepts(const GemmLibrary& library, const cuda::GemmPlan& plan) {
  bool accepted = false;
  CHECK_NOTHROW(accepted = library.run(plan));
  CHECK(accepted);
  return accepted;
}

void check_product(const GemmLibrary& library, const Operand& a, const Operand& b, Dtype dtype,
                   bool fast_accum) {
  const int64_t m = a.fp8.rows;
  const int64_t n = b.fp8.rows;
  CAPTURE(library.hardware.capability, m, n, a.fp8.depth, dtype, fast_accum);
  const bool has_bias = dtype != Dtype::kFloat32 && fast_accum;
  const Floats bias = has_bias ? random_values(1, n, dtype).elements : Floats();
  const Buffer<uint8_t> stored_bias(library.backend, reference::pack(bias, dtype));
  const Buffer<uint8_t> out(library.backend, m * n * element_bytes(dtype));
  if (!accepts(library, cuda::plan_gemm(a.view, b.view, stored_bias.data(), out.data(), dtype,
                                        fast_accum))) {
    return;
  }
  const ExactProduct exact =
      exact_product(a.fp8.dequantized(), b.fp8.dequantized(), m, n, bias, library.tolerance, dtype);
  CHECK(difference(reference::unpack(out.read(), dtype), exact.values, exact.bounds) == "");
}

Route route(const Hardware& hardware, std::string_view a, std::string_view b) {
  return cuda::choose_route(hardware, parse_scaling(a), parse_scaling(b));
}

}  // namespace

TEST_CASE("every native mode's plan computes the product", "[gemm]") {
  constexpr std::array<std::pair<const char*, const char*>, 10> kPairs{{
      {"e4m3/0x0/none", "e4m3/0x0/none"},
      {"e5m2/0x0/none", "e4m3/0x0/none"},
      {"e4m3/0x0/none", "e5m2/0x0/pow2"},
      {"e4m3/1x0/pow2", "e4m3/1x0/pow2"},
      {"e5m2/1x0/none", "e4m3/1x0/none"},
      {"e4m3/1x128/pow2", "e4m3/128x128/pow2"},
      {"e4m3/128x128/none", "e4m3/1x128/none"},
      {"e5m2/1x128/pow2", "e4m3/1x128/pow2"},
      {"e4m3/1x32/e8m0", "e4m3/1x32/e8m0"},
      {"e5m2/1x32/e8m0_floor", "e4m3/1x32/e8m0"},
  }};
  for (const GemmLibrary& library : gemm_libraries()) {
    for (const auto& [of_a, of_b] : kPairs) {
      if (route(library.hardware, of_a, of_b) != Route::kNative) {
        continue;
      }
      // Each side in turn passes a block, and the depth passes four.
      for (const auto [m, n, k] : {std::array{1, 1, 1}, {135, 20, 150}, {20, 135, 530}}) {
        CAPTURE(of_a, of_b);
        const Operand a(library.backend, m, k, of_a);
        const Operand b(library.backend, n, k, of_b);
        check_product(library, a, b, Dtype::kFloat32, true);
        check_product(library, a, b, Dtype::kBFloat16, true);
        check_product(library, a, b, Dtype::kFloat16, false);
      }
    }
  }
}

TEST_CASE("a deep product, which the library may split, counts each term once", "[gemm]") {
  for (const GemmLibrary& library : gemm_libraries()) {
    // Few split counts divide these. Sums of ones are exact even on tensor cores.
    for (const int64_t depth : {16 * 257, 16 * 1031}) {
      CAPTURE(library.hardware.capability, depth);
      const Scaling scaling{.rounding = Rounding::kPow2};
      const auto ones = reference::quantize({16, depth, Floats(16 * depth, 1)}, scaling);
      const Buffer<uint8_t> data(library.backend, ones.data);
      const Buffer<uint8_t> scale(library.backend, ones.scale);
      const Quantized operand{data.data(), scale.data(), scaling, {16, depth}};
      const Buffer<float> out(library.backend, 256);
      if (accepts(library,
                  cuda::plan_gemm(operand, operand, nullptr, out.data(), Dtype::kFloat32, false))) {
        CHECK(difference(out.read(), Floats(256, static_cast<float>(depth))) == "");
      }
    }
  }
}

TEST_CASE("a route is native exactly where the library has the mode", "[gemm]") {
  std::vector<Operand> operands;
  for (const Scaling& scaling : all_scalings()) {
    // Scales of 32 elements exist only as exponents. A scalar beside a vector is expanded first.
    if (scaling.rounding == Rounding::kE8M0) {
      operands.emplace_back(backends().front(), 1, 1, to_text(scaling));
    }
  }
  const Buffer<float> out(backends().front(), 256);
  for (const int capability : {80, 89, 90, 100, 120}) {
    for (const int64_t version : {120700, 120800, 120900, 130100}) {
      const Hardware hardware{.capability = capability, .library = version};
      for (const Operand& a : operands) {
        for (const Operand& b : operands) {
          if (a.fp8.scaling.tile.is_tensor() != b.fp8.scaling.tile.is_tensor()) {
            continue;
          }
          CAPTURE(capability, version, to_text(a.fp8.scaling), to_text(b.fp8.scaling));
          const auto plan =
              cuda::plan_gemm(a.view, b.view, nullptr, out.data(), Dtype::kFloat32, true);
          CHECK(run_on_model(hardware, plan) ==
                (cuda::choose_route(hardware, a.fp8.scaling, b.fp8.scaling) == Route::kNative));
        }
      }
    }
  }
}

TEST_CASE("without a mode, row scales are applied afterwards and others emulated", "[gemm]") {
  CHECK(route(kHopper, "e4m3/1x0/pow2", "e4m3/0x0/pow2") == Route::kNative);
  for (const Hardware hardware : {Hardware{89, 130100}, {90, 120800}, {100, 130100}}) {
    CAPTURE(hardware.capability);
    CHECK(route(hardware, "e4m3/1x0/pow2", "e4m3/1x0/pow2") == Route::kRescaled);
    CHECK(route(hardware, "e4m3/0x0/none", "e5m2/1x0/none") == Route::kRescaled);
    CHECK(route(hardware, "e5m2/1x0/none", "e5m2/1x0/none") == Route::kEmulated);
    CHECK(route(hardware, "e4m3/1x32/pow2", "e4m3/1x32/pow2") == Route::kEmulated);
    CHECK(route(hardware, "e4m3/1x128/pow2", "e4m3/0x0/pow2") == Route::kEmulated);
  }
  CHECK(route({80, 130100}, "e4m3/1x0/pow2", "e4m3/1x0/pow2") == Route::kEmulated);
}

TEST_CASE("a plan that the library could get wrong is refused", "[gemm]") {
  const Backend& host = backends().front();
  const Operand scalar(host, 16, 32, "e4m3/0x0/none");
  const Buffer<float> out(host, 257);
  const auto plan = [&](const Quantized& b, const void* bias, void* target) {
    return cuda::plan_gemm(scalar.view, b, bias, target, Dtype::kFloat32, false);
  };
  Quantized misaligned = scalar.view;
  misaligned.scale = out.data() + 1;
  const Operand deeper(host, 16, 33, "e4m3/0x0/none");
  const Operand by_row(host, 16, 32, "e4m3/1x0/none");
  Quantized empty = scalar.view;
  empty.extent.lines = 0;
  for (const Quantized& b : {misaligned, deeper.view, by_row.view, empty}) {
    CHECK_THROWS_AS(plan(b, nullptr, out.data()), std::invalid_argument);
  }
  CHECK_THROWS_AS(plan(scalar.view, nullptr, out.data() + 1), std::invalid_argument);
  CHECK_THROWS_AS(plan(scalar.view, out.data(), out.data()), std::invalid_argument);

  cuda::GemmPlan unchecked = plan(scalar.view, nullptr, out.data());
  unchecked.a_scale = misaligned.scale;
  CHECK_THROWS_AS(run_on_model(kHopper, unchecked), std::invalid_argument);
}

TEST_CASE("only split counts that divide K are safe", "[gemm]") {
  for (const int splits : {0, 1, 2, 4, 257}) {
    CHECK(cuda::is_safe_split(4112, splits));
  }
  for (const int splits : {3, 7, 32}) {
    CHECK_FALSE(cuda::is_safe_split(4112, splits));
  }
}

}  // namespace torchfp8::test
