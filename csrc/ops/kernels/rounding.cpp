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
constexpr int64_t kSamplesForSteps = 4096;
// The first harmonic is 1 on the grid, 0.2 after a change of 3%, and near 0 for other weights.
constexpr double kLeastHarmonicForSteps = 0.1;

// The distance between the two codes around a magnitude.
float step_at(float size, Format format) {
  const uint32_t binade = larger(to_bits(size) & kInfinityBits, smallest_normal_bits(format));
  return from_bits(binade - (mantissa_width(format) << 23U));
}

float code_below(float size, Format format) {
  return std::floor(size / step_at(size, format)) * step_at(size, format);
}

// The mean of a cosine with `order` periods between two codes, or 0 if chance explains it.
double harmonic(const std::vector<float>& sizes, Format format, int order) {
  double sum = 0;
  for (const float size : sizes) {
    const float place = size / step_at(size, format);
    sum += std::cos(2 * std::numbers::pi_v<float> * static_cast<float>(order) * place);
  }
  const auto count = static_cast<double>(sizes.size());
  return std::abs(sum) > 5 * std::sqrt(count / 2) ? sum / count : 0;  // Five standard deviations.
}

// Every `stride`-th element, on the host.
Tensor sampled(const Tensor& x, int64_t stride) {
  return x.detach()
      .take(at::arange(0, x.numel(), stride, x.options().dtype(at::kLong)))
      .to(at::kCPU, at::kFloat);
}

// Some magnitudes from all over x, each over its scale.
std::vector<float> sampled_sizes(const Tensor& x, const Tensor& scale, const Scaling& scaling) {
  const int64_t stride = (x.numel() / kSamples) | 1;
  const Tensor values = sampled(x, stride);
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

// Whether x lies near one e4m3 grid all over, as after scales that are powers of two, or a single
// one. It needs no recipe and no amax, so a shard serves. Tiles with other scales each lie
// differently between a recipe's codes, and on average rounding to nearest keeps their change.
bool came_from_fp8(const Tensor& x) {
  checked_dtype(x.scalar_type(), "x");
  if (x.is_meta() || x.numel() == 0) {
    return false;
  }
  const Tensor values = sampled(x, (x.numel() / kSamplesForSteps) | 1).abs_();
  std::vector sizes(readable<float>(values), readable<float>(values) + values.numel());
  std::erase_if(sizes, [](float size) { return !std::isnormal(size); });
  if (sizes.empty()) {
    return false;
  }
  // torch's CPU initialisers draw bf16 from few values, which makes the smaller half crowd.
  const auto median = sizes.begin() + (std::ssize(sizes) / 2);
  std::ranges::nth_element(sizes, median);
  sizes.erase(sizes.begin(), median);
  const float largest = std::ranges::max(sizes);
  if (largest < 1.5F * sizes[0]) {  // Values of about one size crowd whatever their origin.
    return false;
  }
  const auto fits_with_largest_at = [&](float top) {
    constexpr Format kFormat = Format::kE4M3;
    std::vector<float> codes(sizes.size());
    std::ranges::transform(sizes, codes.begin(), [&](float size) { return size / largest * top; });
    const float bottom = code_below(codes[0] + step_at(codes[0], kFormat), kFormat);
    std::erase_if(codes, [&](float size) {  // Only whole steps count.
      return size < bottom || size >= code_below(top, kFormat);
    });
    return harmonic(codes, kFormat, 1) > kLeastHarmonicForSteps;
  };
  // Powers of two keep its mantissa. Under another scale, it was one of a binade's codes.
  const float unscaled = from_bits((to_bits(largest) & kMantissaMask) | to_bits(256.0F));
  return std::ranges::any_of(std::array<float, 9>{unscaled, 256, 288, 320, 352, 384, 416, 448, 480},
                             fits_with_largest_at);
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
                                        const OptionalTensor& old_scale,
                                        const OptionalTensor& amax) {
  TORCH_CHECK_VALUE(x.dim() == 2, "x has shape ", x.sym_sizes(), ". Pass a matrix.");
  const Scaling scaling = parse_scaling(scaling_text);
  const QuantizeResult nearest = quantize(x, scaling_text, {}, amax, {}, false, false);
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
    if (x.numel() > 0 &&
        (is_given(old_scale) || came_from_grid(sampled_sizes(x, scale, scaling), scaling.format))) {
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
