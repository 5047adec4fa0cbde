#include "cuda/gemm_plan.h"

#include <stdexcept>
#include <string>

namespace torchfp8::cuda {
namespace {

constexpr int64_t kCublas128 = 120800;
constexpr int64_t kCublas129 = 120900;

ScaleMode scale_mode(const Scaling& scaling) {
  if (scaling.tile.spans_axis()) {
    return scaling.tile.is_tensor() ? ScaleMode::kScalar : ScaleMode::kOuterVector;
  }
  if (scaling.is_mx()) {
    return ScaleMode::kVec32;
  }
  return scaling.tile.is_square() ? ScaleMode::kBlock128 : ScaleMode::kVec128;
}

uint32_t alignment_of(const void* pointer) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer) | 256U;
  return static_cast<uint32_t>(address & (~address + 1));
}

void require(bool condition, const char* rule) {
  if (!condition) {
    throw std::invalid_argument(std::string("cuBLASLt needs ") + rule);
  }
}

}  // namespace

Route choose_route(const Hardware& hardware, const Scaling& a, const Scaling& b) {
  if (hardware.capability < 89 || (a.format == Format::kE5M2 && b.format == Format::kE5M2)) {
    return Route::kEmulated;
  }
  if (a.tile.is_tensor() && b.tile.is_tensor()) {
    return Route::kNative;
  }
  const bool has_fp32_vectors = hardware.capability == 90 && hardware.library >= kCublas129;
  if (a.tile.spans_axis() && b.tile.spans_axis()) {
    return has_fp32_vectors ? Route::kNative : Route::kRescaled;
  }
  const bool blockwise = a.tile.columns == kBlock && b.tile.columns == kBlock &&
                         !(a.tile.is_square() && b.tile.is_square());
  const bool has_mx = hardware.capability >= 100 && hardware.library >= kCublas128;
  return (blockwise && has_fp32_vectors) || (a.is_mx() && b.is_mx() && has_mx) ? Route::kNative
                                                                               : Route::kEmulated;
}

std::string_view route_name(Route route) {
  if (route == Route::kNative) {
    return "cuBLASLt";
  }
  return route == Route::kRescaled ? "cuBLASLt+rescale" : "emulated";
}

GemmPlan plan_gemm(const Quantized& a, const Quantized& b, const void* bias, void* out,
                   Dtype out_dtype, bool fast_accum) {
  require(padded(a.extent.depth) == padded(b.extent.depth), "operands of one depth");
  require(a.extent.lines > 0 && b.extent.lines > 0 && a.extent.depth > 0, "nonempty operands");
  require(a.scaling.tile.is_tensor() == b.scaling.tile.is_tensor(), "two scalar scales or none");
  require(bias == nullptr || out_dtype != Dtype::kFloat32, "a 16-bit output to add a bias");
  for (const void* pointer :
       std::initializer_list<const void*>{a.data, b.data, a.scale, b.scale, bias, out}) {
    require(alignment_of(pointer) >= kPointerAlignment, "pointers aligned to 16 bytes");
  }
  const GemmShape shape{
      .m = padded(b.extent.lines),
      .n = padded(a.extent.lines),
      .k = padded(a.extent.depth),
      .a_format = b.scaling.format,
      .b_format = a.scaling.format,
      .a_mode = scale_mode(b.scaling),
      .b_mode = scale_mode(a.scaling),
      .d_type = out_dtype,
      .has_bias = bias != nullptr,
      // Scales that change along K promote the partial sums anyway, and refuse the option.
      .fast_accum = fast_accum && a.scaling.tile.spans_axis(),
      .a_alignment = alignment_of(b.data),
      .b_alignment = alignment_of(a.data),
      .d_alignment = alignment_of(out),
      .bias_alignment = alignment_of(bias),
  };
  return {.shape = shape,
          .a = b.data,
          .b = a.data,
          .a_scale = b.scale,
          .b_scale = a.scale,
          .bias = bias,
          .d = out,
          .c = out};
}

GemmPlan accumulating(GemmPlan plan, const void* addend) {
  require(alignment_of(addend) >= kPointerAlignment, "pointers aligned to 16 bytes");
  plan.c = addend;
  plan.shape.accumulates = true;
  plan.shape.d_alignment = smaller(plan.shape.d_alignment, alignment_of(addend));
  return plan;
}

}  // namespace torchfp8::cuda
