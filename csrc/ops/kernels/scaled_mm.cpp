#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>

#include "ops/kernels/cpu_gemm.h"
#include "ops/kernels/operators.h"
#include "ops/support/device.h"

namespace torchfp8::ops {
namespace {

void check_operands(const Fp8& a, const Fp8& b, c10::SymIntArrayRef size) {
  a.check("a");
  b.check("b");
  check_same_device(a.data, "a", b.data, "b");
  TORCH_SYM_CHECK(a.data.sym_size(1).sym_eq(b.data.sym_size(1)), "a is ", a.data.sym_sizes(),
                  " and b is ", b.data.sym_sizes(),
                  ". scaled_mm computes a @ b.T, so their last dimensions must match.");
  check_gemm_sides(size);
  for (const SymInt& side : size) {
    TORCH_SYM_CHECK(side.sym_ge(0), "size is ", size, ". Its entries cannot be negative.");
  }
  TORCH_SYM_CHECK(padded(row_count(size)).sym_eq(a.data.sym_size(0)) &
                      padded(column_count(size)).sym_eq(b.data.sym_size(0)),
                  "size is ", size, ", which does not pad to the ", a.data.sym_size(0), " x ",
                  b.data.sym_size(0), " product of a and b. Pass the product's unpadded size.");
}

// Calls `work` with what the routes need of a CUDA device.
template <class Work>
auto on_gemm_device(c10::Device device, const Work& work) {
  return work({.hardware = hardware_of(device),
               .library = [&](const cuda::GemmPlan& plan) { return run_cublaslt(device, plan); },
               .verdicts = &verdicts_of(device),
               .is_capturing = [&] { return is_capturing(device); }});
}

Tensor multiply(const Product& product) {
  if (product.a.data.is_cpu()) {
    return multiply_on_cpu(product);
  }
  return on_gemm_device(product.a.data.device(),
                        [&](const GemmDevice& device) { return multiply_on(device, product); });
}

// sum = addend + a b^T. `sum` is contiguous, and may be the addend.
void accumulate(const Fp8& a, const Fp8& b, bool fast_accum, const Tensor& addend,
                const Tensor& sum) {
  check_operands(a, b, sum.sym_sizes());
  check_gemm_sides({a.data.sym_size(0), b.data.sym_size(0), a.data.sym_size(1)});
  checked_dtype(sum.scalar_type(), "sum");
  check_same_device(sum, "sum", a.data, "a");
  if (sum.is_meta()) {
    return;
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::AutoDispatchBelowADInplaceOrView no_views;
  const bool is_empty = a.data.numel() == 0 || b.data.numel() == 0;
  if ((is_empty || sum.is_cpu()) && !sum.is_same(addend)) {
    sum.copy_(addend);
  }
  if (is_empty) {
    return;
  }
  const Product product{.a = a.pack(),
                        .b = b.pack(),
                        .m = row_count(sum.sym_sizes()).expect_int(),
                        .n = column_count(sum.sym_sizes()).expect_int(),
                        .out_dtype = sum.scalar_type(),
                        .fast_accum = fast_accum};
  const Tensor matrix = sum.view({product.m, product.n});
  if (sum.is_cpu()) {
    add_on_cpu(product, matrix);
    return;
  }
  on_gemm_device(sum.device(), [&](const GemmDevice& device) {
    add_on(device, product, addend.contiguous().view_as(matrix), matrix);
  });
}

}  // namespace

Tensor scaled_mm(const Tensor& a_data, const Tensor& a_scale, std::string_view a_scaling,
                 const Tensor& b_data, const Tensor& b_scale, std::string_view b_scaling,
                 c10::SymIntArrayRef size, const OptionalTensor& bias, at::ScalarType out_dtype,
                 bool fast_accum) {
  const Fp8 a{.data = a_data, .scale = a_scale, .scaling = parse_scaling(a_scaling)};
  const Fp8 b{.data = b_data, .scale = b_scale, .scaling = parse_scaling(b_scaling)};
  check_operands(a, b, size);
  check_gemm_sides({a_data.sym_size(0), b_data.sym_size(0), a_data.sym_size(1)});
  checked_dtype(out_dtype, "out_dtype");
  if (is_given(bias)) {
    check_bias(*bias, column_count(size), a_data);
  }
  const at::TensorOptions options = a_data.options().dtype(out_dtype);
  if (a_data.is_meta()) {
    return at::empty_symint(size, options);
  }
  if (a_data.numel() == 0 || b_data.numel() == 0) {
    const Tensor result = at::empty_symint(size, options);
    return is_given(bias) ? result.copy_(*bias) : result.zero_();
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::AutoDispatchBelowADInplaceOrView no_views;  // Callers may write into the result.
  Tensor result = multiply({.a = a.pack(),
                            .b = b.pack(),
                            .m = row_count(size).expect_int(),
                            .n = column_count(size).expect_int(),
                            .bias = is_given(bias) ? bias->to(out_dtype) : Tensor(),
                            .out_dtype = out_dtype,
                            .fast_accum = fast_accum});
  return reshaped(std::move(result), C10_AS_INTARRAYREF_SLOW(size));
}

void add_scaled_mm(Tensor& sum, const Tensor& a, const Tensor& a_scale, std::string_view a_scaling,
                   const Tensor& b, const Tensor& b_scale, std::string_view b_scaling,
                   bool fast_accum) {
  TORCH_CHECK_VALUE(sum.is_meta() || sum.is_contiguous(), "sum has strides ", sum.sym_strides(),
                    ". Make it contiguous.");
  accumulate({a, a_scale, parse_scaling(a_scaling)}, {b, b_scale, parse_scaling(b_scaling)},
             fast_accum, sum, sum);
}

Tensor scaled_addmm(const Tensor& addend, const Tensor& a, const Tensor& a_scale,
                    std::string_view a_scaling, const Tensor& b, const Tensor& b_scale,
                    std::string_view b_scaling, bool fast_accum) {
  Tensor sum = allocate(addend.sym_sizes(), addend.scalar_type(), addend);
  accumulate({a, a_scale, parse_scaling(a_scaling)}, {b, b_scale, parse_scaling(b_scaling)},
             fast_accum, addend, sum);
  return sum;
}

}  // namespace torchfp8::ops
