// A GPU's routes for experts, on CPU tensors, against a model of aten::_scaled_grouped_mm.
#include <ATen/ops/full.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>

#include "core/recipe.h"
#include "harness/scheduler.h"
#include "operators/tensors.h"
#include "ops/kernels/grouped_routes.h"
#include "ops/support/device.h"

namespace torchfp8::test {
namespace {

using Offsets = std::vector<int32_t>;
using reference::groups;

constexpr std::string_view kRow = "e4m3/1x0/pow2";
constexpr std::string_view kMx = "e4m3/1x32/e8m0";

// One group's operand: `lines` of `depth` codes, and the scales that start at `first_scale`.
Values decode(const Tensor& codes, const Tensor& scales, int64_t first_scale) {
  const bool is_mx = scales.scalar_type() == at::kFloat8_e8m0fnu;
  Values values{codes.size(0), codes.size(1)};
  const reference::ScaleLayout layout{.tile = {1, is_mx ? 32 : 0},
                                      .swizzled_bytes = is_mx,
                                      .rows = values.rows,
                                      .depth = values.columns};
  const auto* first = static_cast<const uint8_t*>(codes.const_data_ptr());
  const auto* scale = static_cast<const char*>(scales.const_data_ptr());
  for (int64_t i = 0; i < values.rows; ++i) {
    REQUIRE(first_scale + layout.position(i, values.columns - 1) < scales.numel());
    for (int64_t k = 0; k < values.columns; ++k) {
      values.at(i, k) = reference::decode(first[(i * codes.stride(0)) + k], Format::kE4M3) *
                        layout.read(scale + (first_scale * scales.element_size()), i, k);
    }
  }
  return values;
}

// What torch 2.11 checks on the host: GroupedBlas.cpp and GroupedMMUtils.h.
void check_on_host(int capability, const ops::ScaledGroupedMm& call) {
  const Tensor& a = call.self;
  const Tensor b = call.mat2.mT();
  const bool is_mx = call.scale_a.scalar_type() == at::kFloat8_e8m0fnu;
  const int64_t count = call.offs.numel();
  REQUIRE((is_mx ? capability / 10 == 10 : capability == 90));
  REQUIRE(call.scale_b.scalar_type() == (is_mx ? at::kFloat8_e8m0fnu : at::kFloat));
  REQUIRE((call.offs.scalar_type() == at::kInt && call.offs.dim() == 1 && count < 1024));
  REQUIRE((a.dim() == 2 && (b.dim() == 2 || a.size(1) == b.size(-1)) && b.size(-2) % 16 == 0));
  for (const auto& [data, scale] : {std::pair(a, call.scale_a), std::pair(b, call.scale_b)}) {
    // Contiguous, since the MX kernel takes its strides from the sizes.
    REQUIRE((data.scalar_type() == at::kFloat8_e4m3fn && data.is_contiguous()));
    REQUIRE((data.size(-1) % 16 == 0 && reinterpret_cast<uintptr_t>(data.data_ptr()) % 16 == 0));
    REQUIRE(scale.is_contiguous());
    if (data.dim() == 3) {
      const int64_t blocked = groups(data.size(1), 128) * 128 * groups(data.size(2) / 32, 4) * 4;
      REQUIRE(data.size(0) == count);
      REQUIRE(scale.sizes().vec() == std::vector{count, is_mx ? blocked : data.size(1)});
    } else if (is_mx) {
      REQUIRE((scale.dim() == 2 && scale.size(0) >= data.size(0)));
    } else {
      REQUIRE(scale.sizes().vec() == std::vector{data.size(0) * (b.dim() == 2 ? count : 1)});
    }
  }
}

// Where each group's operands lie, and the device's assertions, are those of GroupMMCommon.cuh and
// of MSLK's MXFP8 kernel. What neither writes is left as NaN.
Tensor run_grouped_model(int capability, const ops::ScaledGroupedMm& call) {
  check_on_host(capability, call);
  const Tensor& a = call.self;
  const Tensor b = call.mat2.mT();
  const bool is_mx = call.scale_a.scalar_type() == at::kFloat8_e8m0fnu;
  const bool along_depth = b.dim() == 2;
  const auto [m, n, count] = std::tuple(a.size(0), b.size(-2), call.offs.numel());
  const Tensor out = at::full(along_depth ? std::vector{count, m, n} : std::vector{m, n}, NAN);
  int64_t begin = 0;
  int64_t mx_blocks = 0;
  for (int64_t group = 0; group < count; ++group) {
    const int64_t size = call.offs.const_data_ptr<int32_t>()[group] - begin;
    REQUIRE((size >= 0 && begin + size <= a.size(along_depth ? 1 : 0)));
    REQUIRE((!along_depth || size % (is_mx ? 32 : 16) == 0));
    const auto of_depth = [&](const Tensor& data, const Tensor& scale) {
      return decode(data.narrow(1, begin, size), scale,
                    is_mx ? mx_blocks * groups(data.size(0), 128) * 512 : group * data.size(0));
    };
    if (size > 0) {
      const int64_t first_scale = is_mx ? mx_blocks * 512 * groups(a.size(1) / 32, 4) : begin;
      const Values left = along_depth ? of_depth(a, call.scale_a)
                                      : decode(a.narrow(0, begin, size), call.scale_a, first_scale);
      const Values right = along_depth
                               ? of_depth(b, call.scale_b)
                               : decode(b[group], call.scale_b, group * call.scale_b.size(1));
      (along_depth ? out[group] : out.narrow(0, begin, size))
          .copy_(to_tensor(left, at::kFloat).mm(to_tensor(right, at::kFloat).t()));
    }
    begin += size;
    mx_blocks += groups(size, 128);
  }
  return out.to(at::kBFloat16);
}

// Whether ScaledGroupMM.cu takes the tile that spills registers, for a weight's gradient.
bool spills(const ops::ScaledGroupedMm& call) {
  const std::array sides{call.self.size(0), call.mat2.size(1),
                         call.self.size(1) / call.offs.numel()};
  const bool is_large =
      std::ranges::count_if(sides, [](int64_t side) { return side >= 2048; }) >= 2;
  return !call.use_fast_accum && !is_large && sides[0] > 128 && sides[1] > 128;
}

Tensor offsets_tensor(Offsets offsets) {
  return at::from_blob(offsets.data(), {std::ssize(offsets)}, at::kInt).clone();
}

Tensor rounded(const Tensor& x, std::string_view scaling) {
  const Tensor dense = x.contiguous();
  const float* first = dense.const_data_ptr<float>();
  const Values values{x.size(0), x.size(1), Floats(first, first + x.numel())};
  return to_tensor(reference::quantize(values, parse_scaling(scaling)).dequantized(), at::kFloat)
      .narrow(0, 0, x.size(0))
      .narrow(1, 0, x.size(1));
}

// An output [rows, n] from tokens and a stack, or a gradient [groups, k, n] from two sets of
// tokens.
struct Problem {
  Problem(std::string_view of_both, Offsets offsets, bool gives_stack, int64_t rows = 205,
          int64_t k = 150, int64_t n = 19)
      : scaling(of_both),
        ends(std::move(offsets)),
        a(to_tensor(random_values(rows, k), at::kFloat)),
        b(to_tensor(random_values(gives_stack ? rows : std::ssize(ends) * n, gives_stack ? n : k),
                    at::kFloat)) {
    const int64_t count = std::ssize(ends);
    b = gives_stack ? b : b.view({count, n, k});
    const Tensor table = ops::group_table(offsets_tensor(ends), rows);
    const auto cast = [&](const Tensor& x) {
      const auto [rowwise, row_scale, colwise, column_scale] = ops::grouped_quantize(
          x, x.dim() == 2 ? ops::OptionalTensor(table) : std::nullopt, count, scaling, scaling, {});
      return ops::Fp8{.data = ops::or_undefined(gives_stack ? colwise : rowwise),
                      .scale = ops::or_undefined(gives_stack ? column_scale : row_scale),
                      .scaling = parse_scaling(scaling)};
    };
    product = {.a = cast(a),
               .b = cast(b),
               .table = table,
               .groups = count,
               .m = gives_stack ? k : rows,
               .n = n,
               .out_dtype = at::kFloat,
               .fast_accum = !gives_stack};
  }

  // Each group alone, from the reference's casts. An idle group and spare rows must be exactly 0.
  void check(const Tensor& out) const {
    REQUIRE(out.is_contiguous());
    const bool gives_stack = product.gives_stack();
    const Tensor expected =
        out.new_zeros(gives_stack ? std::vector{product.groups, product.m, product.n}
                                  : std::vector{product.m, product.n});
    const Tensor magnitudes = expected.clone();
    for (int64_t group = 0, begin = 0; group < product.groups; begin = ends[group++]) {
      if (const int64_t size = ends[group] - begin; size > 0) {
        const Tensor own = a.narrow(0, begin, size);
        const Tensor left = rounded(gives_stack ? own.t() : own, scaling);
        const Tensor right =
            rounded(gives_stack ? b.narrow(0, begin, size).t() : b[group], scaling);
        const auto part = [&](const Tensor& x) {
          return gives_stack ? x[group] : x.narrow(0, begin, size);
        };
        part(expected).copy_(left.mm(right.t()));
        part(magnitudes).copy_(left.abs().mm(right.abs().t()));
      }
    }
    REQUIRE(out.sizes() == expected.sizes());
    const Tensor bounds = expected.abs().mul(0x1p-8).add(magnitudes, 2e-6);
    CHECK(out.sub(expected).abs().le(bounds).all().item<bool>());
  }

  std::string_view scaling;
  Offsets ends;
  Tensor a;
  Tensor b;
  ops::GroupedProduct product{};
};

// A device whose grouped GEMM is the model, after `fault` has changed the call.
struct Device {
  explicit Device(int of_gpu, cuda::Verdict verdict = cuda::Verdict::kRight) : capability(of_gpu) {
    verdicts[cuda::kGroupedMode] = verdict;
  }

  template <class Use>
  auto with(const Use& use) {
    const auto library = [&](ops::ScaledGroupedMm call) {
      ++calls;
      fault(call);
      return run_grouped_model(capability, call);
    };
    return use({c10::kCPU, {capability, 130100}, library, &verdicts, [&] { return capturing; }});
  }

  Tensor multiply(const Problem& problem) {
    return with([&](const ops::GroupedGemmDevice& device) {
      return ops::multiply_groups_on(device, problem.product);
    });
  }

  int capability;
  void (*fault)(ops::ScaledGroupedMm&) = [](ops::ScaledGroupedMm& /*call*/) {};
  cuda::ModeVerdicts verdicts;
  bool capturing = false;
  int calls = 0;
};

}  // namespace

TEST_CASE("one grouped GEMM gives each group's own product", "[groups]") {
  for (const auto& [capability, scaling] : {std::pair(90, kRow), std::pair(100, kMx)}) {
    for (const Offsets& ends : {Offsets{0, 1, 198, 198, 203}, Offsets{205, 205}, Offsets{0, 0}}) {
      for (const bool gives_stack : {false, true}) {
        CAPTURE(capability, ends, gives_stack);
        Device device(capability);
        const Problem problem(scaling, ends, gives_stack);
        problem.check(device.multiply(problem));
        CHECK(device.calls == 1);
      }
    }
  }
}

TEST_CASE("a weight's gradient avoids the spilling tile without fast accumulation", "[groups]") {
  Problem problem(kRow, {3, 9}, true, 10, 2048, 144);
  Device device(90);
  device.fault = [](ops::ScaledGroupedMm& call) { CHECK((!call.use_fast_accum && !spills(call))); };
  problem.check(device.multiply(problem));

  // A cast that is made long enough is taken as it is.
  const Scaling row = parse_scaling(kRow);
  const int64_t depth = cuda::depth_against_spills({row, row}, 2048, 144, 2);
  problem.product.a.data = ops::or_undefined(
      std::get<2>(ops::grouped_quantize(problem.a, problem.product.table, 2, {}, kRow, {}, depth)));
  REQUIRE(problem.product.a.data.size(1) == 4096);
  problem.check(device.multiply(problem));

  for (const auto& [outputs, inputs] : {std::pair(2048, 2048), {128, 4096}, {1024, 1024}}) {
    CHECK(cuda::depth_against_spills({row, row}, outputs, inputs, 2) == 0);
  }
  CHECK(cuda::depth_against_spills({row, row}, 2048, 512, 256) == int64_t{256} * 2048);
  CHECK(cuda::depth_against_spills({row, row}, 2048, 512, 257) == 0);  // Past 1 GiB.
}

TEST_CASE("the route is settled by the first to ask for it, even under a tracer", "[groups]") {
  Device device(90, cuda::Verdict::kUnchecked);
  bool works = true;
  SECTION("with a grouped GEMM that works") {}
  SECTION("with none") {
    device.fault = [](ops::ScaledGroupedMm& /*call*/) { TORCH_CHECK_NOT_IMPLEMENTED(false, "no"); };
    works = false;
  }
  const c10::InferenceMode inference(GENERATE(false, true));
  const c10::impl::IncludeDispatchKeyGuard tracer(c10::DispatchKey::Python);
  const Scaling row = parse_scaling(kRow);
  CHECK(works == device.with([&](const ops::GroupedGemmDevice& gpu) {
    return ops::takes_one_gemm(gpu, {row, row, 4, 32});
  }));
}

TEST_CASE("what the grouped GEMM would refuse takes a GEMM for each expert", "[groups]") {
  struct Case {
    int capability;
    std::string_view scaling;
    int64_t depth;
  };
  for (const auto [capability, scaling, depth] :
       {Case{89, kRow, 32}, Case{100, kRow, 32}, Case{90, kMx, 32}, Case{120, kMx, 32},
        Case{100, kMx, 48}, Case{90, "e5m2/1x0/pow2", 32}, Case{90, "e4m3/0x0/none", 32},
        Case{90, "e4m3/1x128/pow2", 32}}) {
    CAPTURE(capability, scaling, depth);
    Device device(capability);
    const Problem problem(scaling, {3, 3, 9}, false, 10, depth);
    problem.check(device.multiply(problem));
    CHECK(device.calls == 0);
  }
  const Scaling row = parse_scaling(kRow);
  CHECK(cuda::has_grouped_gemm({90, 130100}, {row, row, 1023, 32}));
  CHECK_FALSE(cuda::has_grouped_gemm({90, 130100}, {row, row, 1024, 32}));
}

TEST_CASE("the grouped GEMM is checked at first use, and left if it fails", "[groups]") {
  using cuda::Verdict;
  const Problem problem(kRow, {3, 3, 9}, false, 10, 32);
  Device device(90, Verdict::kUnchecked);
  Verdict expected = Verdict::kRight;
  SECTION("a right one, first met during a capture") {
    device.capturing = true;
    problem.check(device.multiply(problem));
    CHECK((device.calls == 1 && device.verdicts[cuda::kGroupedMode] == Verdict::kUnchecked));
    device.capturing = false;
  }
  SECTION("one that takes another group's scales for a weight's gradient") {
    device.fault = [](ops::ScaledGroupedMm& call) {
      call.scale_b = call.mat2.dim() == 2 ? call.scale_b.roll(call.mat2.size(1)) : call.scale_b;
    };
    expected = Verdict::kWrong;
  }
  SECTION("one that this build of torch lacks") {
    device.fault = [](ops::ScaledGroupedMm& /*call*/) { TORCH_CHECK_NOT_IMPLEMENTED(false, "no"); };
    expected = Verdict::kRefused;
  }
  problem.check(device.multiply(problem));
  CHECK(device.verdicts[cuda::kGroupedMode] == expected);
  device.calls = 0;
  problem.check(device.multiply(problem));
  CHECK(device.calls == (expected == Verdict::kRight ? 1 : 0));
}

TEST_CASE("bad offsets give NaN where the host does not see them, and else raise", "[groups]") {
  Problem problem(kRow, {7, 7, 10}, false, 10, 32);
  const Offsets bad{7, 2, 1000};
  ops::on_device(at::kCPU, [&](const Kernels& kernels) {
    kernels.group_table({bad.data(), 10, {ops::writable<int32_t>(problem.product.table), 3}});
  });
  CHECK(Device(90).multiply(problem).isnan().all().item<bool>());
  CHECK_THROWS_WITH(Device(89).multiply(problem), Catch::Matchers::StartsWith("offsets[1] is"));
}

TEST_CASE("the grouped route launches the same for 8 experts as for 128", "[groups]") {
  const auto launches = [](int capability, std::string_view scaling, int32_t experts) {
    Offsets ends(experts);
    std::ranges::generate(ends, [end = 0]() mutable { return ++end; });
    Device device(capability);
    harness::traffic = {};
    device.multiply(Problem(scaling, ends, false, experts, 32, 16));
    return harness::traffic.launches + device.calls;
  };
  // The table, two casts, the GEMM and the spare rows. Rows add two amax passes and their scales.
  for (const int32_t experts : {8, 128}) {
    CHECK(launches(90, kRow, experts) == 8);
    CHECK(launches(100, kMx, experts) == 5);
  }
}

TEST_CASE("tokens are read once for both orientations", "[groups]") {
  constexpr int64_t kSide = 256;
  const Tensor x = to_tensor(random_values(kSide, kSide), at::kBFloat16);
  const Tensor table = ops::group_table(offsets_tensor({32, 160, 256}), kSide);
  for (const auto& [scaling, bytes] : {std::pair(kRow, 6), std::pair(kMx, 4)}) {
    harness::traffic = {};
    ops::grouped_quantize(x, table, 3, scaling, scaling, {});
    CHECK(harness::traffic.loaded + harness::traffic.stored == bytes * kSide * kSide);
  }
}

}  // namespace torchfp8::test
