#include "ops/kernels/gemm_routes.h"

#include <ATen/ops/add.h>
#include <ATen/ops/addcmul.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/zeros_like.h>

#include <mutex>
#include <set>
#include <string>

#include "ops/kernels/mode_check.h"
#include "ops/kernels/operators.h"

namespace torchfp8::ops {
namespace {

using cuda::Route;
using cuda::Verdict;

Tensor first_rows(const Tensor& matrix, int64_t count) {
  return matrix.size(0) == count ? matrix : matrix.narrow(0, 0, count);
}

Tensor finish(const Tensor& sums, const Product& product) {
  if (product.bias.defined()) {
    sums.add_(product.bias);
  }
  return sums.to(product.out_dtype).contiguous();
}

Tensor without_padding(const Tensor& out, const Product& product) {
  const Tensor rows = first_rows(out, product.m);
  return rows.size(1) == product.n ? rows : rows.narrow(1, 0, product.n);
}

Tensor empty_padded_output(const Product& product, at::ScalarType dtype) {
  return at::empty({product.a.data.size(0), product.b.data.size(0)},
                   product.a.data.options().dtype(dtype));
}

Tensor padded_bias(const Product& product, int64_t width) {
  const int64_t padding = width - product.n;
  return packed(padding == 0 ? product.bias : at::constant_pad_nd(product.bias, {0, padding}));
}

// cuBLASLt pairs row scales only with row scales.
Fp8 matched_to(const Fp8& operand, const Fp8& partner) {
  if (!operand.scaling.tile.is_tensor() || partner.scaling.tile.is_tensor()) {
    return operand;
  }
  Fp8 by_row = operand;
  by_row.scaling.tile = partner.scaling.tile;
  by_row.scale = operand.scale.reshape({1}).expand({operand.data.size(0)}).contiguous();
  return by_row;
}

OptionalTensor multiply_natively(GemmLibrary library, const Product& product) {
  const Fp8 a = matched_to(product.a, product.b);
  const Fp8 b = matched_to(product.b, product.a);
  const Tensor out = empty_padded_output(product, product.out_dtype);
  // Beside an fp32 output the library takes only a bf16 bias, which would round it.
  const bool fused_bias = product.bias.defined() && product.out_dtype != at::kFloat;
  const Tensor bias = fused_bias ? padded_bias(product, out.size(1)) : Tensor();
  if (!library(cuda::plan_gemm(a.view(), b.view(), readable<void>(bias), writable<void>(out),
                               checked_dtype(product.out_dtype, "out_dtype"),
                               product.fast_accum))) {
    return std::nullopt;
  }
  const Tensor result = without_padding(out, product);
  return fused_bias ? result.contiguous() : finish(result, product);
}

bool add_natively(GemmLibrary library, const Product& product, const Tensor& addend,
                  const Tensor& sum) {
  const Fp8 a = matched_to(product.a, product.b);
  const Fp8 b = matched_to(product.b, product.a);
  return library(cuda::accumulating(
      cuda::plan_gemm(a.view(), b.view(), nullptr, writable<void>(sum),
                      checked_dtype(sum.scalar_type(), "sum"), product.fast_accum),
      addend.const_data_ptr()));
}

OptionalTensor multiply_then_rescale(GemmLibrary library, const Product& product) {
  const auto unscaled = [](const Fp8& operand) {
    return Fp8{.data = operand.data, .scale = {}, .scaling = {.format = operand.scaling.format}};
  };
  const Tensor out = empty_padded_output(product, at::kFloat);
  if (!library(cuda::plan_gemm(unscaled(product.a).view(), unscaled(product.b).view(), nullptr,
                               writable<void>(out), Dtype::kFloat32, product.fast_accum))) {
    return std::nullopt;
  }
  const Tensor sums = without_padding(out.mul_(product.a.scale.view({-1, 1})), product);
  // One pass applies the other scale, adds the bias, drops the padding and rounds.
  const Tensor of_columns =
      product.b.scale.view({-1}).expand({out.size(1)}).narrow(0, 0, product.n);
  Tensor result = at::empty({product.m, product.n}, out.options().dtype(product.out_dtype));
  return product.bias.defined() ? at::addcmul_out(result, product.bias, sums, of_columns)
                                : at::mul_out(result, sums, of_columns);
}

std::atomic<Verdict>& verdict_on(const GemmDevice& device, Route route, const Product& product) {
  return (*device.verdicts)[cuda::mode_of(route, product.a.scaling, product.b.scaling)];
}

// Gives nothing if the route's mode fails its check, or the library refuses this shape.
OptionalTensor try_route(const GemmDevice& device, Route route, const Product& product) {
  const auto multiply = [&](const Product& given) {
    return route == Route::kNative ? multiply_natively(device.library, given)
                                   : multiply_then_rescale(device.library, given);
  };
  auto& verdict = verdict_on(device, route, product);
  // The check waits for the device, which a capture forbids. The next call outside one makes it.
  // Threads that meet here each make the same check.
  if (verdict == Verdict::kUnchecked && !device.is_capturing()) {
    verdict = check_mode(product, route, multiply);
  }
  return cuda::has_failed(verdict) ? std::nullopt : multiply(product);
}

const char* reason_to_leave(Verdict verdict) {
  if (verdict == Verdict::kWrong) {
    return "gave a wrong result for a test product of";
  }
  return verdict == Verdict::kRefused ? "refused every test product of"
                                      : "has no safe algorithm for a shape of";
}

void warn_once(const std::string& message) {
  static std::mutex mutex;
  static std::set<std::string> given;
  if (const std::scoped_lock lock(mutex); !given.insert(message).second) {
    return;
  }
  TORCH_WARN(message);
}

void warn_of_route(const cuda::Hardware& hardware, const Product& product, Route route,
                   const char* reason) {
  warn_once(c10::str("torchfp8: cuBLASLt ", hardware.library, " on sm_", hardware.capability, " ",
                     reason, " ", to_text(product.a.scaling), " x ", to_text(product.b.scaling),
                     ", so it takes the slower route '", cuda::route_name(route),
                     "'. torchfp8.summary(model) lists each layer's route."));
}

// Accumulation has a check of its own in each mode. There the addend is the bias.
bool try_accumulating(const GemmDevice& device, const Product& product, const Tensor& addend,
                      const Tensor& sum) {
  auto& verdict =
      (*device.verdicts)[cuda::accumulating_mode_of(product.a.scaling, product.b.scaling)];
  if (verdict == Verdict::kUnchecked && !device.is_capturing()) {
    verdict = check_mode(product, Route::kNative, [&](const Product& given) {
      const Tensor start = given.bias.expand({given.m, given.n}).contiguous();
      const Tensor apart = at::zeros_like(start);
      if (!add_natively(device.library, given, start, apart)) {
        return OptionalTensor();
      }
      // The loss accumulates in place and in fp32. The mean of both is wrong if either is.
      const Tensor in_place = start.to(at::kFloat);
      const bool ran = add_natively(device.library, given, in_place, in_place);
      return OptionalTensor(ran ? in_place.add_(apart).mul_(0.5) : apart);
    });
  }
  if (!cuda::has_failed(verdict) && add_natively(device.library, product, addend, sum)) {
    return true;
  }
  warn_once(c10::str("torchfp8: cuBLASLt ", device.hardware.library, " on sm_",
                     device.hardware.capability, " ", reason_to_leave(verdict), " ",
                     to_text(product.a.scaling), " x ", to_text(product.b.scaling),
                     " with beta = 1, so the product is added in a pass of its own."));
  return false;
}

}  // namespace

std::pair<Tensor, Tensor> decoded_factors(const Product& product, at::ScalarType dtype,
                                          int64_t width) {
  const int64_t depth = product.a.data.size(1);
  const Tensor b = decoded(product.b, dtype);
  b.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef{depth, width}, {1, depth});
  return {reshaped(decoded(product.a, dtype), {product.m, depth}), b};
}

Tensor multiply_dequantized(const Product& product, bool has_bf16_gemm) {
  // FP8 times a power of two is exact in bf16, which a GPU multiplies far faster than fp32.
  const bool in_bf16 = has_bf16_gemm && product.a.scaling.rounding != Rounding::kNone &&
                       product.b.scaling.rounding != Rounding::kNone;
  // The GEMM then rounds to the output's dtype itself. Its fast kernels need that output's rows to
  // start on 16-byte boundaries, so another width keeps its padding until afterwards.
  const bool direct = in_bf16 && product.out_dtype == at::kBFloat16;
  const int64_t width = direct && product.n % 8 != 0 ? product.b.data.size(0) : product.n;
  const auto [a, b] = decoded_factors(product, in_bf16 ? at::kBFloat16 : at::kFloat, width);
  if (direct) {
    const Tensor out =
        product.bias.defined() ? at::addmm(padded_bias(product, width), a, b) : at::mm(a, b);
    return without_padding(out, product).contiguous();
  }
  return finish(in_bf16 ? at::mm(a, b, at::kFloat) : at::mm(a, b), product);
}

Tensor multiply_on(const GemmDevice& device, const Product& product) {
  const Scaling& a = product.a.scaling;
  const Scaling& b = product.b.scaling;
  const Route fastest = cuda::choose_route(device.hardware, a, b);
  if (fastest != Route::kNative) {
    warn_of_route(device.hardware, product, fastest, "has no mode for");
  }
  Route route = fastest;
  OptionalTensor result;
  for (; route != Route::kEmulated; route = cuda::next_slower(route, a, b)) {
    result = try_route(device, route, product);
    if (result) {
      break;
    }
  }
  if (route != fastest) {
    warn_of_route(device.hardware, product, route,
                  reason_to_leave(verdict_on(device, fastest, product)));
  }
  if (result) {
    return *std::move(result);
  }
  return multiply_dequantized(product,
                              product.a.data.is_cuda() && device.hardware.capability >= 80);
}

void add_on(const GemmDevice& device, const Product& product, const Tensor& addend, Tensor sum) {
  const Route route =
      cuda::trusted_route(device.hardware, *device.verdicts, product.a.scaling, product.b.scaling);
  const bool fits =
      product.m % kPadding == 0 && product.n % kPadding == 0 &&
      reinterpret_cast<uintptr_t>(addend.const_data_ptr()) % cuda::kPointerAlignment == 0;
  if (route != Route::kNative || !fits || !try_accumulating(device, product, addend, sum)) {
    at::add_out(sum, addend, multiply_on(device, product));
  }
}

}  // namespace torchfp8::ops
