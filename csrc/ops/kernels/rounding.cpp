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

// Higher ones would see the last bits of bf16, which rounding to even leaves uneven.
constexpr int kHarmonics = 3;

struct Sensitivity {
  int64_t samples;
  // The share of the samples that is left out, from the smallest up.
  double left_out;
  // Rounding to nearest loses about twice a harmonic's size of a small change.
  std::array<double, kHarmonics> least;
};

constexpr Sensitivity kForOneRounding{65536, 0, {0.015, 0.015, 0.015}};
// Here a false alarm would cost each step time and error. torch's CPU initialisers draw bf16 from
// few values, which crowd too, but mainly the small ones.
constexpr Sensitivity kForEachStep{16384, 0.5, {0.07, 0.14, 0.21}};

// The distance between the two codes around a magnitude.
float step_at(float size, Format format) {
  const uint32_t binade = larger(to_bits(size) & kInfinityBits, smallest_normal_bits(format));
  return from_bits(binade - (mantissa_width(format) << 23U));
}

// Some magnitudes from all over x, each over its scale.
std::vector<float> sampled_sizes(const Tensor& x, const Tensor& scale, const Scaling& scaling,
                                 int64_t samples) {
  const int64_t stride = (x.numel() / samples) | 1;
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
bool came_from_grid(const Tensor& x, const Tensor& scale, const Scaling& scaling,
                    const Sensitivity& sensitivity) {
  const Format format = scaling.format;
  std::vector<float> sizes = sampled_sizes(x, scale, scaling, sensitivity.samples);
  // Zeros crowd in any weight.
  std::erase_if(sizes, [&](float size) {
    return !std::isfinite(size) || size < from_bits(smallest_normal_bits(format));
  });
  if (sizes.empty()) {
    return false;
  }
  // Only whole steps count, and the one that holds the largest value is filled in part.
  const auto code_below = [&](float size) {
    return std::floor(size / step_at(size, format)) * step_at(size, format);
  };
  const auto first =
      sizes.begin() + std::llround(sensitivity.left_out * static_cast<double>(sizes.size() - 1));
  std::ranges::nth_element(sizes, first);
  const float bottom = code_below(*first);
  const float top = code_below(std::ranges::max(sizes));
  std::erase_if(sizes, [&](float size) { return size < bottom || size >= top; });
  const auto count = static_cast<double>(std::max<size_t>(sizes.size(), 1));
  const double chance = 5 / std::sqrt(2 * count);  // Five standard deviations.
  for (int order = 1; order <= kHarmonics; ++order) {
    double sum = 0;
    for (const float size : sizes) {
      const float place = size / step_at(size, format);
      sum += std::cos(2 * std::numbers::pi_v<float> * static_cast<float>(order) * place);
    }
    if (std::abs(sum) / count > std::max(sensitivity.least.at(order - 1), chance)) {
      return true;
    }
  }
  return false;
}

// Whether a recipe that casts x so should round it stochastically.
bool needs_stochastic_casts(const Tensor& x, std::string_view scaling_text) {
  TORCH_CHECK_VALUE(x.dim() == 2, "x has shape ", x.sym_sizes(), ". Pass a matrix.");
  const Scaling scaling = parse_scaling(scaling_text);
  if (x.is_meta() || x.numel() == 0) {
    return false;
  }
  const Tensor rows = x.slice(0, 0, kBlock);
  const Tensor amax = scaling.tile.is_tensor() ? amax_candidates(x, std::nullopt, 0) : Tensor();
  const QuantizeResult cast = quantize(rows, scaling_text, {}, if_defined(amax), {}, false, false);
  return came_from_grid(rows, or_undefined(std::get<1>(cast)), scaling, kForEachStep);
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
    if (x.numel() > 0 &&
        (is_given(old_scale) || came_from_grid(x, scale, scaling, kForOneRounding))) {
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
  library.def("_needs_stochastic_casts(Tensor x, str scaling) -> bool",
              torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd,
                              TORCH_FN(needs_stochastic_casts)));
}

}  // namespace torchfp8::ops
