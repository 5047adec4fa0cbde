// Measures what a cast to FP8 does to a matrix, for torchfp8.monitor.
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>

#include <cmath>

#include "core/recipe.h"
#include "ops/kernels/operators.h"
#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

// A scale and its reciprocal are rounded, so a tile's amax can exceed its limit by this factor.
constexpr double kRoundingSlack = 1 + 0x1p-20;

// The codes, and their values in fp32, both in the shape of x.
std::pair<Tensor, Tensor> round_trip(const Tensor& x, std::string_view scaling,
                                     const OptionalTensor& amax) {
  TORCH_CHECK_VALUE(x.dim() == 2, "x has shape ", x.sym_sizes(), ". Pass a matrix.");
  const QuantizeResult cast = dispatch<quantize>("torchfp8::quantize", x, scaling, std::nullopt,
                                                 amax, std::nullopt, false, false);
  const Tensor data = or_undefined(std::get<0>(cast));
  const auto unpadded = [&](const Tensor& padded) {
    return padded.narrow_symint(0, 0, x.sym_size(0)).narrow_symint(1, 0, x.sym_size(1));
  };
  return {unpadded(data),
          unpadded(dispatch<dequantize>("torchfp8::_dequantize", data,
                                        or_undefined(std::get<1>(cast)), scaling, at::kFloat))};
}

// The values that the cast leaves, in fp32. A given `amax` replaces the measured one.
Tensor rounded(const Tensor& x, std::string_view scaling, const OptionalTensor& amax) {
  return round_trip(x, scaling, amax).second;
}

// Sums that can be added over casts: the counts of all, nonzero, flushed and saturated elements,
// then the squared norms of the signal and of the noise.
Tensor cast_totals(const Tensor& x, std::string_view scaling, const OptionalTensor& amax) {
  const auto [codes, values] = round_trip(x, scaling, amax);
  const Tensor exact = x.to(at::kFloat);
  const Tensor nonzero = exact.ne(0);
  const Tensor at_limit =
      codes.to(at::kFloat).abs().eq(largest_value(parse_scaling(scaling).format));
  const Tensor counts =
      at::stack({nonzero.new_full({}, x.sym_numel(), at::kLong), nonzero.sum(),
                 nonzero.logical_and(values.eq(0)).sum(),
                 at_limit.logical_and(exact.abs().gt(values.abs().mul(kRoundingSlack))).sum()});
  const auto norm = [](const Tensor& y) {
    return at::linalg_vector_norm(y, 2, std::nullopt, false, at::kDouble);
  };
  return at::cat(
      {counts.to(at::kDouble), at::stack({norm(exact), norm(exact.sub(values))}).square()});
}

// The largest amax of a tile over the smallest that is not zero. 1 for a matrix of zeros.
Tensor scale_spread(const Tensor& x, at::IntArrayRef tile) {
  const Tensor amaxes = dispatch<amax>("torchfp8::amax", x, tile).to(at::kDouble);
  return amaxes.max().div(amaxes.where(amaxes.gt(0), INFINITY).min()).clamp_min(1);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  define_composite(library, "_rounded(Tensor x, str scaling, Tensor? amax) -> Tensor",
                   TORCH_FN(rounded));
  define_composite(library, "_cast_totals(Tensor x, str scaling, Tensor? amax) -> Tensor",
                   TORCH_FN(cast_totals));
  define_composite(library, "_scale_spread(Tensor x, int[2] tile) -> Tensor",
                   TORCH_FN(scale_spread));
}

}  // namespace torchfp8::ops
