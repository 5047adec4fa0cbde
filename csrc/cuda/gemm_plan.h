// Which route a GEMM takes, and the cuBLASLt call for it as plain data. No CUDA header is needed,
// so all of this is checked on any host.
#pragma once

#include <string_view>

#include "core/layout.h"
#include "core/recipe.h"

namespace torchfp8::cuda {

struct Hardware {
  int capability;   // 90 for sm_90
  int64_t library;  // cublasLtGetVersion()
};

enum class Route : uint8_t {
  kNative,    // One cuBLASLt call.
  kRescaled,  // An unscaled FP8 GEMM to fp32, then the row scales in passes of their own.
  kEmulated,  // Dequantize, then a high-precision GEMM.
};

Route choose_route(const Hardware& hardware, const Scaling& a, const Scaling& b);
std::string_view route_name(Route route);

// The values are cublasLtMatmulMatrixScale_t's.
enum class ScaleMode : uint8_t {
  kScalar = 0,
  kVec32 = 2,
  kOuterVector = 3,
  kVec128 = 4,
  kBlock128 = 5,
};

// In cuBLAS's terms: column-major D[m, n] = transpose(A[k, m]) B[k, n] + bias[m], with leading
// dimensions k, k and m. Row-major out = a b^T is that with A = b and B = a.
struct GemmShape {
  int64_t m;
  int64_t n;
  int64_t k;
  Format a_format;
  Format b_format;
  ScaleMode a_mode;
  ScaleMode b_mode;
  Dtype d_type;  // The bias's too.
  bool has_bias;
  bool fast_accum;
  // In bytes, at most 256.
  uint32_t a_alignment;
  uint32_t b_alignment;
  uint32_t d_alignment;  // C's too.
  uint32_t bias_alignment;
  bool accumulates = false;  // The product is added to what C holds.

  bool operator==(const GemmShape&) const = default;
};

struct GemmPlan {
  GemmShape shape;  // All that the choice of algorithm depends on.
  const void* a;
  const void* b;
  const void* a_scale;  // Null is 1.
  const void* b_scale;
  const void* bias;
  void* d;
  const void* c;  // What is accumulated to, laid out as D. It may be D itself.
};

constexpr int kPointerAlignment = 16;  // For data, bias and scales, scalar ones included.
// Keeps every row stride within int32 bytes, past which one algorithm gives wrong results.
constexpr int64_t kLargestGemmSide = int64_t{1} << 28;

// out[padded(a.lines), padded(b.lines)] = a b^T + bias, for operands on the native route that are
// not empty. A whole-tensor scale beside row scales must have been expanded to rows. The bias is
// padded, has out's dtype, and is null for fp32. Throws std::invalid_argument otherwise.
GemmPlan plan_gemm(const Quantized& a, const Quantized& b, const void* bias, void* out,
                   Dtype out_dtype, bool fast_accum);

// The same product, added to `addend`.
GemmPlan accumulating(GemmPlan plan, const void* addend);

// Some cuBLASLt algorithms give wrong results when their split count does not divide K.
constexpr bool is_safe_split(int64_t k, int splits) { return splits <= 1 || k % splits == 0; }

}  // namespace torchfp8::cuda
