#include "support/cublaslt_model.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <stdexcept>
#include <string>

#include "support/inputs.h"

namespace torchfp8::test {
namespace {

using cuda::GemmShape;
using cuda::ScaleMode;

bool is_128_block(ScaleMode mode) {
  return mode == ScaleMode::kVec128 || mode == ScaleMode::kBlock128;
}

bool has_modes(const cuda::Hardware& hardware, const GemmShape& shape) {
  const bool hopper_modes = hardware.capability == 90 && hardware.library >= 120900;
  if (is_128_block(shape.a_mode) && is_128_block(shape.b_mode)) {
    return hopper_modes && !shape.fast_accum && shape.m % 8 == 0 && shape.n % 8 == 0 &&
           (shape.a_mode == ScaleMode::kVec128 || shape.b_mode == ScaleMode::kVec128);
  }
  if (shape.a_mode != shape.b_mode) {
    return false;
  }
  if (shape.a_mode == ScaleMode::kVec32) {
    return hardware.capability >= 100 && hardware.library >= 120800;
  }
  return shape.a_mode == ScaleMode::kScalar ? hardware.capability >= 89 : hopper_modes;
}

bool is_supported(const cuda::Hardware& hardware, const GemmShape& shape) {
  const bool fp32 = shape.d_type == Dtype::kFloat32;
  // Beside fp32 the bias is bf16, whereas a plan's bias has the output's type.
  return has_modes(hardware, shape) && shape.m > 0 && shape.n > 0 && shape.k > 0 &&
         shape.k % 16 == 0 && shape.m % (fp32 ? 4 : 8) == 0 && !(fp32 && shape.has_bias) &&
         (shape.a_format == Format::kE4M3 || shape.b_format == Format::kE4M3);
}

void require_aligned(const void* pointer, uint32_t claimed, const std::string& name) {
  if (!std::has_single_bit(claimed) || claimed < 16 || claimed > 256 ||
      reinterpret_cast<uintptr_t>(pointer) % claimed != 0) {
    throw std::invalid_argument(name + " is misaligned");
  }
}

Tile tile_of(ScaleMode mode) {
  if (is_128_block(mode)) {
    return {.rows = mode == ScaleMode::kBlock128 ? 128 : 1, .columns = 128};
  }
  return {.rows = mode == ScaleMode::kScalar ? 0 : 1,
          .columns = mode == ScaleMode::kVec32 ? 32 : 0};
}

// Column-major [k, columns] is row-major [columns, k].
Values operand(const void* data, const void* scales, Format format, ScaleMode mode, int64_t columns,
               int64_t k) {
  if (scales == nullptr && mode != ScaleMode::kScalar) {
    throw std::invalid_argument("only a scalar scale may be null");
  }
  const reference::ScaleLayout layout{.tile = tile_of(mode),
                                      .swizzled_bytes = mode == ScaleMode::kVec32,
                                      .rows = columns,
                                      .depth = k};
  Values values{.rows = columns, .columns = k};
  for (int64_t j = 0; j < columns; ++j) {
    for (int64_t i = 0; i < k; ++i) {
      values.at(j, i) = reference::decode(static_cast<const uint8_t*>(data)[i + (j * k)], format) *
                        (scales == nullptr ? 1 : layout.read(scales, j, i));
    }
  }
  return values;
}

}  // namespace

bool run_on_model(const cuda::Hardware& hardware, const cuda::GemmPlan& plan) {
  const GemmShape& shape = plan.shape;
  if (!is_supported(hardware, shape)) {
    return false;
  }
  require_aligned(plan.a, shape.a_alignment, "A");
  require_aligned(plan.b, shape.b_alignment, "B");
  require_aligned(plan.c, shape.d_alignment, "C");
  require_aligned(plan.d, shape.d_alignment, "D");
  require_aligned(plan.bias, shape.bias_alignment, "the bias");
  require_aligned(plan.a_scale, 16, "A's scale");
  require_aligned(plan.b_scale, 16, "B's scale");

  const Values a = operand(plan.a, plan.a_scale, shape.a_format, shape.a_mode, shape.m, shape.k);
  const Values b = operand(plan.b, plan.b_scale, shape.b_format, shape.b_mode, shape.n, shape.k);
  const auto* bias_bytes = static_cast<const uint8_t*>(plan.bias);
  const Floats bias =
      shape.has_bias ? reference::unpack({bias_bytes, bias_bytes + (2 * shape.m)}, shape.d_type)
                     : Floats(shape.m);
  const auto* c = static_cast<const uint8_t*>(plan.c);
  const int64_t count = shape.m * shape.n;
  Floats d = shape.accumulates
                 ? reference::unpack({c, c + (count * element_bytes(shape.d_type))}, shape.d_type)
                 : Floats(count);
  for (int64_t column = 0; column < shape.n; ++column) {
    for (int64_t row = 0; row < shape.m; ++row) {
      double sum = double{bias[row]} + d[row + (column * shape.m)];
      for (int64_t i = 0; i < shape.k; ++i) {
        sum += double{a.at(row, i)} * b.at(column, i);
      }
      d[row + (column * shape.m)] = static_cast<float>(sum);
    }
  }
  std::ranges::copy(reference::pack(d, shape.d_type), static_cast<uint8_t*>(plan.d));
  return true;
}

ExactProduct exact_product(const Values& a, const Values& b, int64_t m, int64_t n,
                           const Floats& bias, double tolerance, Dtype dtype) {
  constexpr double kSmallestHalf = 0x1p-24;
  ExactProduct product;
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      double sum = bias.empty() ? 0 : bias[j];
      double magnitudes = std::abs(sum);
      for (int64_t k = 0; k < a.columns; ++k) {
        const double term = double{a.at(i, k)} * b.at(j, k);
        sum += term;
        magnitudes += std::abs(term);
      }
      product.values.push_back(static_cast<float>(sum));
      product.bounds.push_back(static_cast<float>(
          (tolerance * magnitudes) + (rounding_error(dtype) * std::abs(sum)) + kSmallestHalf));
    }
  }
  return product;
}

}  // namespace torchfp8::test
