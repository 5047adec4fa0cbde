// A quantized operand, and the two stages of a layer that work on it: cast and multiply.
//
// Note [Operands]
// A layer takes each operand as a tensor, which autograd follows, and beside it whatever already
// exists of its FP8 form: casts, or only amaxes. The cast stage adds what is missing, and reads the
// tensor only for that. Shared, reused, gathered and users' own casts all arrive this way. The
// caller answers for their being the tensor's present value; nothing here remembers anything.
#pragma once

#include <ATen/core/List.h>
#include <ATen/core/grad_mode.h>

#include "ops/autograd/cast_spec.h"
#include "ops/kernels/operators.h"

namespace torchfp8::ops {

// An operand's tensors as they cross the dispatcher, in the order of torchfp8/_tensor/operand.py.
using OperandParts = std::optional<c10::List<OptionalTensor>>;

inline OptionalText text_of(const std::optional<Scaling>& scaling) {
  return scaling ? OptionalText(to_text(*scaling)) : std::nullopt;
}

// Whether a call made now gives `x`, which may be undefined, a gradient.
inline bool trains(const Tensor& x) {
  return x.defined() && x.requires_grad() && at::GradMode::is_enabled();
}

// Any tensor may be undefined.
struct Operand {
  Fp8 rowwise;
  Fp8 colwise;
  Tensor block_amax;   // What the cast measured, for delayed scaling's history.
  Tensor column_sums;  // For the bias's gradient.
  // What to scale an orientation by, in the form that `quantize` takes.
  Tensor rowwise_amax;
  Tensor colwise_amax;

  // The casts have `scaling` if that is given, and otherwise those of `spec`.
  static Operand from_parts(const OperandParts& parts, const CastSpec& spec, OptionalText scaling);
  // `reported` is what the producer of `x` measured when it was asked for `spec.report()`.
  static Operand from_report(const Tensor& x, const Tensor& reported, const CastSpec& spec);

  bool has_casts() const { return rowwise.data.defined() || colwise.data.defined(); }
};

// The values index delayed scaling's amaxes.
enum class Role : uint8_t { kInput, kWeight, kGradOutput };

struct CastOptions {
  Role role;
  Tensor delayed_amaxes;  // Undefined without delayed scaling.
  bool compiling = false;
  bool column_sums = false;
};

// In these three, `x` is one tensor, or several matrices of which each lies below the one before.
// Adds the amaxes that are cheaper to get now than inside `quantize`.
Operand with_amaxes(at::TensorList x, Operand known, const CastSpec& spec,
                    const CastOptions& options);
// Adds the orientations of `spec` that `known` lacks: by transposing its bytes where that is exact,
// and otherwise from `x`.
Operand with_casts(at::TensorList x, Operand known, const CastSpec& spec,
                   const CastOptions& options);

inline Operand cast_operand(at::TensorList x, const Operand& known, const CastSpec& spec,
                            const CastOptions& options) {
  return with_casts(x, with_amaxes(x, known, spec, options), spec, options);
}

// `after` keeps a compiler from moving the work ahead of that tensor, into the forward pass.
Fp8 transposed(const Fp8& x, const Tensor& after = {});
bool transposes_exactly(const Fp8& x);

// [M, K] @ [N, K].mT + bias, in the shape `size`.
Tensor multiply(const Fp8& a, const Fp8& b, c10::SymIntArrayRef size, const Tensor& bias,
                at::ScalarType dtype, bool fast_accum);
// addend + [M, K] @ [N, K].mT, in the GEMM. It has the addend's shape and dtype.
Tensor multiply_onto(const Tensor& addend, const Fp8& a, const Fp8& b, bool fast_accum);
// The same product, added to `sum` in place and in the GEMM.
void add_product(const Tensor& sum, const Fp8& a, const Fp8& b, bool fast_accum);

}  // namespace torchfp8::ops
