#include "ops/kernels/rounding.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/recipe.h"
#include "ops/kernels/operators.h"
#include "ops/support/device.h"

namespace torchfp8::ops {
namespace {

constexpr int64_t kSamples = 65536;
// Higher ones would see the last bits of bf16, which rounding to even leaves uneven.
constexpr int kHarmonics = 3;
// Rounding to nearest loses about twice a harmonic's size of a small change.
constexpr double kLeastHarmonic = 0.015;
constexpr int64_t kCornerRows = 32;
constexpr double kLeastCloseness = 0.1;
constexpr double kClosenessIfUnchanged = 0.98;  // bf16 holds such values only nearly.

// The distance between the two codes around a magnitude.
float step_at(float size, Format format) {
  const uint32_t binade = larger(to_bits(size) & kInfinityBits, smallest_normal_bits(format));
  return from_bits(binade - (mantissa_width(format) << 23U));
}

float code_below(float size, Format format) {
  return std::floor(size / step_at(size, format)) * step_at(size, format);
}

// The mean of a cosine with `order` periods between two codes. It is 0 unless that is beyond
// chance.
double harmonic(const std::vector<float>& sizes, Format format, int order) {
  double sum = 0;
  for (const float size : sizes) {
    const float place = size / step_at(size, format);
    sum += std::cos(2 * std::numbers::pi_v<float> * static_cast<float>(order) * place);
  }
  const auto count = static_cast<double>(sizes.size());
  return std::abs(sum) > 5 * std::sqrt(count / 2) ? sum / count : 0;  // Five standard deviations.
}

// Some magnitudes from all over x, each over its scale.
std::vector<float> sampled_sizes(const Tensor& x, const Tensor& scale, const Scaling& scaling) {
  const int64_t stride = (x.numel() / kSamples) | 1;
  const Tensor values = x.take(at::arange(0, x.numel(), stride, x.options().dtype(at::kLong)))
                            .to(at::kCPU, at::kFloat);
  const Tensor scales = scale.cpu();
  const Quantized on_host{nullptr, scales.const_data_ptr(), scaling, {x.size(0), x.size(1)}};
  std::vector<float> sizes(values.numel());
  for (int64_t i = 0; i < values.numel(); ++i) {
    const float factor = on_host.scale_at(i * stride / x.size(1), i * stride % x.size(1));
    sizes[i] = std::abs(readable<float>(values)[i]) / factor;
  }
  return sizes;
}

// Whether they crowd at some places between two codes. Ordinary weights lie evenly there.
bool came_from_grid(std::vector<float> sizes, Format format) {
  // Zeros crowd in any weight, and the step that holds the largest value is filled only in part.
  float top = 0;
  for (const float size : sizes) {
    top = std::max(top, code_below(size, format));
  }
  std::erase_if(sizes, [&](float size) {
    return !std::isfinite(size) || size < from_bits(smallest_normal_bits(format)) || size >= top;
  });
  for (int order = 1; order <= kHarmonics; ++order) {
    if (std::abs(harmonic(sizes, format, order)) > kLeastHarmonic) {
      return true;
    }
  }
  return false;
}

// The first harmonic of the larger half of `sizes`, at best, if their largest is one of `tops`.
// torch's CPU initialisers draw bf16 from few values, so the smaller half may crowd in any weight.
double crowding(std::vector<float> sizes, std::initializer_list<float> tops) {
  std::erase_if(sizes, [](float size) { return !std::isnormal(size); });
  if (sizes.empty()) {
    return 0;
  }
  const auto median = sizes.begin() + (std::ssize(sizes) / 2);
  std::ranges::nth_element(sizes, median);
  sizes.erase(sizes.begin(), median);
  const float largest = std::ranges::max(sizes);
  double best = 0;
  for (const float top : tops) {
    std::vector<float> codes = sizes;
    std::ranges::transform(sizes, codes.begin(), [&](float size) { return size / largest * top; });
    const float least = codes[0] + step_at(codes[0], Format::kE4M3);
    std::erase_if(codes, [&](float size) {  // Only whole steps count.
      return size < code_below(least, Format::kE4M3) || size >= code_below(top, Format::kE4M3);
    });
    best = std::max(best, harmonic(codes, Format::kE4M3, 1));
  }
  return best;
}

// 1 if x's values are e4m3's under any usual scales, 0.2 after a change of 3%, and about 0 for an
// ordinary weight. It reads the first rows, and of those a corner that lies within one block.
double closeness_to_grid(const Tensor& x) {
  TORCH_CHECK_VALUE(x.dim() == 2, "x has shape ", x.sym_sizes(), ". Pass a matrix.");
  if (x.is_meta() || x.numel() == 0) {
    return 0;
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor rows = x.detach().slice(0, 0, kCornerRows).to(at::kCPU, at::kFloat).abs();
  const Tensor corner = rows.slice(1, 0, kBlock).contiguous();
  const Tensor by_row = corner.div(rows.amax(1, true)).contiguous();
  const auto listed = [](const Tensor& sizes) {
    return std::vector(readable<float>(sizes), readable<float>(sizes) + sizes.numel());
  };
  // Powers of two keep its mantissa. A tensor's or a block's scale makes it one of the last codes.
  const float largest =
      from_bits((to_bits(corner.max().item<float>()) & kMantissaMask) | to_bits(256.0F));
  return std::max(crowding(listed(corner), {largest, 256, 288, 320, 352, 384, 416, 448, 480}),
                  crowding(listed(by_row), {448 * by_row.nan_to_num().max().item<float>()}));
}

bool came_from_fp8(const Tensor& x) { return closeness_to_grid(x) > kLeastCloseness; }

// Rounding to other scales keeps too little of a change in some blocks, and too much in others.
bool changed_since_fp8(const Tensor& x) {
  const double closeness = closeness_to_grid(x);
  return kLeastCloseness < closeness && closeness < kClosenessIfUnchanged;
}

}  // namespace

void round_again(const Kernels& kernels, const StackView& x, const Fp8& cast) {
  int64_t rows_above = 0;
  for (const MatrixView& band : x.bands) {
    kernels.round_stochastically({.x = band.matrix,
                                  .scaling = cast.scaling,
                                  .scale = readable<void>(cast.scale),
                                  .seed = nullptr,
                                  .data = writable<uint8_t>(cast.data),
                                  .rows_above = rows_above,
                                  .rows_below = x.rows - rows_above - band.matrix.rows});
    rows_above += band.matrix.rows;
  }
}

std::tuple<Tensor, Tensor> round_weight(const Tensor& x, std::string_view scaling_text,
                                        const OptionalTensor& old_scale) {
  TORCH_CHECK_VALUE(x.dim() == 2, "x has shape ", x.sym_sizes(), ". Pass a matrix.");
  const Scaling scaling = parse_scaling(scaling_text);
  const QuantizeResult nearest = quantize(x, scaling_text, {}, {}, {}, false, false);
  const Tensor data = or_undefined(std::get<0>(nearest)).view(at::kByte);
  Tensor scale = or_undefined(std::get<1>(nearest));
  if (is_given(old_scale)) {
    check_alike(*old_scale, "old_scale", scale, "the new scale");
    if (scaling.rounding == Rounding::kNone) {
      // Another scale would round every element afresh. This clips by half a step at most.
      scale = at::where(scale.isclose(*old_scale, 1.0 / 32, 0), *old_scale, scale);
    }
  }
  on_device(x.device(), [&](const Kernels& kernels) {
    if (x.numel() > 0 && (is_given(old_scale) || changed_since_fp8(x) ||
                          came_from_grid(sampled_sizes(x, scale, scaling), scaling.format))) {
      // The values seed the draws: ranks agree, and a later rounding does not push the same way.
      const Tensor seed = data.view(at::kLong).sum();
      kernels.round_stochastically({.x = MatrixView(x).matrix,
                                    .scaling = scaling,
                                    .scale = readable<void>(scale),
                                    .seed = readable<int64_t>(seed),
                                    .data = writable<uint8_t>(data)});
    }
  });
  return {data, scale};
}

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  library.def(
      "_came_from_fp8(Tensor x) -> bool",
      torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, TORCH_FN(came_from_fp8)));
}

}  // namespace torchfp8::ops
