// Rounds a weight to FP8 without losing a small change to values that came from FP8.
//
// Neighbouring e4m3 values lie 6% to 12% apart, and a fine-tune's change is mostly smaller.
// Rounding to nearest would give back the old codes, so such values are rounded stochastically. Any
// other weight is rounded to nearest, which has less error.
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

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

// The distance between the two codes around a magnitude.
float step_at(float size, Format format) {
  const uint32_t binade = larger(to_bits(size) & kInfinityBits, smallest_normal_bits(format));
  return from_bits(binade - (mantissa_width(format) << 23U));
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
    top = std::max(top, std::floor(size / step_at(size, format)) * step_at(size, format));
  }
  std::erase_if(sizes, [&](float size) {
    return !std::isfinite(size) || size < from_bits(smallest_normal_bits(format)) || size >= top;
  });
  const auto count = static_cast<double>(std::max<size_t>(sizes.size(), 1));
  const double chance = 5 / std::sqrt(2 * count);  // Five standard deviations.
  for (int order = 1; order <= kHarmonics; ++order) {
    double sum = 0;
    for (const float size : sizes) {
      const float place = size / step_at(size, format);
      sum += std::cos(2 * std::numbers::pi_v<float> * static_cast<float>(order) * place);
    }
    if (std::abs(sum) / count > std::max(kLeastHarmonic, chance)) {
      return true;
    }
  }
  return false;
}

}  // namespace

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

}  // namespace torchfp8::ops
