#include "ops/kernels/gemm_routes.h"

#include <ATen/ops/addcmul.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/mul.h>

#include <mutex>
#include <set>
#include <string>

#include "ops/kernels/operators.h"

namespace torchfp8::ops {
namespace {

using cuda::Route;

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
  Tensor bias;
  if (fused_bias) {
    const int64_t padding = out.size(1) - product.n;
    bias = packed(padding == 0 ? product.bias : at::constant_pad_nd(product.bias, {0, padding}));
  }
  if (!library(cuda::plan_gemm(a.view(), b.view(), readable<void>(bias), writable<void>(out),
                               checked_dtype(product.out_dtype, "out_dtype"),
                               product.fast_accum))) {
    return std::nullopt;
  }
  const Tensor result = without_padding(out, product);
  return fused_bias ? result.contiguous() : finish(result, product);
}

bool has_row_scales(const Product& product) {
  const Tile a = product.a.scaling.tile;
  const Tile b = product.b.scaling.tile;
  return a.spans_axis() && b.spans_axis() && !(a.is_tensor() && b.is_tensor());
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

}  // namespace

Tensor multiply_dequantized(const Product& product, bool has_bf16_gemm) {
  // FP8 times a power of two is exact in bf16, which a GPU multiplies far faster than fp32.
  const bool in_bf16 = has_bf16_gemm && product.a.scaling.rounding != Rounding::kNone &&
                       product.b.scaling.rounding != Rounding::kNone;
  const Tensor a = decoded(product.a, in_bf16 ? at::kBFloat16 : at::kFloat);
  const Tensor b = decoded(product.b, a.scalar_type());
  // Nobody else holds these, so they are reshaped in place: a view costs as much as a small GEMM.
  const int64_t depth = a.size(1);
  a.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef{product.m, depth}, {depth, 1});
  b.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef{depth, product.n}, {1, depth});
  return finish(in_bf16 ? at::mm(a, b, at::kFloat) : at::mm(a, b), product);
}

Tensor multiply_on(const cuda::Hardware& hardware, GemmLibrary library, const Product& product) {
  const Route route = cuda::choose_route(hardware, product.a.scaling, product.b.scaling);
  constexpr const char* kRefused = "has no safe algorithm for a shape of";
  if (route != Route::kNative) {
    warn_of_route(hardware, product, route, "has no mode for");
  } else if (OptionalTensor result = multiply_natively(library, product)) {
    return *std::move(result);
  }
  if (route != Route::kEmulated) {
    // The library refuses row scales on some shapes where it takes none.
    if (OptionalTensor result =
            has_row_scales(product) ? multiply_then_rescale(library, product) : std::nullopt) {
      if (route == Route::kNative) {
        warn_of_route(hardware, product, Route::kRescaled, kRefused);
      }
      return *std::move(result);
    }
    warn_of_route(hardware, product, Route::kEmulated, kRefused);
  }
  return multiply_dequantized(product, product.a.data.is_cuda() && hardware.capability >= 80);
}

}  // namespace torchfp8::ops
