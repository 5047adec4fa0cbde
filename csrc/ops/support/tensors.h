// Checks on tensors, and their translation into the kernels' plain structures.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <optional>

#include "core/quantize_job.h"

namespace torchfp8::ops {

using at::Tensor;
using c10::SymInt;
using OptionalTensor = std::optional<Tensor>;

inline bool is_given(const OptionalTensor& tensor) { return tensor && tensor->defined(); }
inline Tensor or_undefined(const OptionalTensor& tensor) { return tensor.value_or(Tensor()); }
inline OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}
inline std::optional<at::ScalarType> dtype_if_given(const OptionalTensor& tensor) {
  return tensor && tensor->defined() ? std::optional(tensor->scalar_type()) : std::nullopt;
}

// Rounds a parameter's gradient as torch's layers do. Autograd would not where `grad_dtype` is
// set, as FSDP2 sets it.
inline Tensor in_dtype(const OptionalTensor& gradient, std::optional<at::ScalarType> dtype) {
  return gradient && dtype ? gradient->to(*dtype) : Tensor();
}

// `name` is the argument's, for the error message.
Dtype checked_dtype(at::ScalarType dtype, const char* name);
void check_same_device(const Tensor& tensor, const char* name, const Tensor& other,
                       const char* other_name);
// The same device, dtype and shape.
void check_alike(const Tensor& tensor, const char* name, const Tensor& x, const char* x_name);
// For amaxes, multipliers and delayed state: fp32, and on the device of `x`.
void check_floats(const Tensor& tensor, const char* name, const Tensor& x);
void check_count(const Tensor& tensor, const char* name, const SymInt& count);
// A norm's weight or bias, which may be absent.
void check_parameter(const OptionalTensor& parameter, const char* name, const Tensor& x);
void check_norm_input(const Tensor& x);
void check_bias(const Tensor& bias, const SymInt& outputs, const Tensor& input);
void check_gemm_sides(c10::SymIntArrayRef sides);

// Every backward calls this first.
void refuse_double_backward();

// An uninitialised, contiguous tensor on the device of `beside`. Only kernels may call it.
Tensor allocate(c10::SymIntArrayRef size, at::ScalarType dtype, const Tensor& beside);

// Gives a contiguous tensor that nobody else holds another shape. A view costs as much as a small
// GEMM.
Tensor reshaped(Tensor owned, at::IntArrayRef size);

at::ScalarType torch_dtype(Format format);
at::ScalarType scale_dtype(const Scaling& scaling);

// Any tensor is a matrix: the last dimension is its columns, and all others are its rows.
SymInt row_count(c10::SymIntArrayRef size);
SymInt column_count(c10::SymIntArrayRef size);

// A matrix over x's memory, or over a copy where its leading dimensions have no common stride.
struct MatrixView {
  explicit MatrixView(const Tensor& x);
  Tensor owner;
  Matrix matrix;
};

// Matrices of one width, taken as one: each lies below the one before. They stay where they are if
// each is whole blocks high, and are otherwise copied together.
struct StackView {
  explicit StackView(at::TensorList parts);
  // Raises unless they can be stacked.
  static SymInt checked_height(at::TensorList parts);

  // Calls `work` with `job` for each band, from the top down.
  void for_each_band(QuantizeJob job, c10::function_ref<void(const QuantizeJob&)> work) const;

  c10::SmallVector<MatrixView, 3> bands;
  int64_t rows = 0;
};

// Contiguous and aligned to 16 bytes: `tensor` itself, unless it needs a copy to be so.
Tensor packed(const Tensor& tensor);

// A weight, a bias or a table, which is packed or undefined.
Parameter as_parameter(const Tensor& tensor);

template <class T>
T* writable(const Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(tensor.mutable_data_ptr()) : nullptr;
}

template <class T>
const T* readable(const Tensor& tensor) {
  return tensor.defined() ? static_cast<const T*>(tensor.const_data_ptr()) : nullptr;
}

// One orientation of a quantized matrix, as `quantize` returns it.
struct Fp8 {
  Tensor data;
  Tensor scale;
  Scaling scaling;

  void check(const char* name) const;
  Fp8 pack() const { return {.data = packed(data), .scale = packed(scale), .scaling = scaling}; }
  // Of packed tensors.
  Quantized view() const;
};

}  // namespace torchfp8::ops
