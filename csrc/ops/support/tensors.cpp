#include "ops/support/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <sys/mman.h>

#include <memory>

#include "core/producer_job.h"
#include "core/recipe.h"
#include "cuda/gemm_plan.h"

namespace torchfp8::ops {

Dtype checked_dtype(at::ScalarType dtype, const char* name) {
  if (dtype == at::kBFloat16) {
    return Dtype::kBFloat16;
  }
  if (dtype == at::kHalf) {
    return Dtype::kFloat16;
  }
  TORCH_CHECK_TYPE(dtype == at::kFloat, name, " is ", c10::getDtypeNames(dtype).first,
                   ". Use float32, bfloat16 or float16.");
  return Dtype::kFloat32;
}

void check_same_device(const Tensor& tensor, const char* name, const Tensor& other,
                       const char* other_name) {
  TORCH_CHECK(tensor.device() == other.device(), name, " is on ", tensor.device(), " and ",
              other_name, " is on ", other.device(), ". Move them to one device.");
}

void check_alike(const Tensor& tensor, const char* name, const Tensor& x, const char* x_name) {
  check_same_device(tensor, name, x, x_name);
  TORCH_CHECK(tensor.scalar_type() == x.scalar_type() && tensor.sym_sizes() == x.sym_sizes(), name,
              " is ", tensor.scalar_type(), tensor.sym_sizes(), " and ", x_name, " is ",
              x.scalar_type(), x.sym_sizes(), ". Give them one dtype and shape.");
}

void check_floats(const Tensor& tensor, const char* name, const Tensor& x) {
  TORCH_CHECK_TYPE(tensor.scalar_type() == at::kFloat, name, " is ",
                   c10::getDtypeNames(tensor.scalar_type()).first, ". Use float32.");
  check_same_device(tensor, name, x, "the data");
}

void check_count(const Tensor& tensor, const char* name, const SymInt& count) {
  TORCH_SYM_CHECK(tensor.sym_numel().sym_eq(count), name, " has ", tensor.sym_numel(),
                  " elements. It needs ", count, ".");
}

void check_bias(const Tensor& bias, const SymInt& outputs, const Tensor& input) {
  checked_dtype(bias.scalar_type(), "bias");
  check_same_device(bias, "bias", input, "the input");
  TORCH_CHECK_VALUE(bias.dim() == 1, "bias has shape ", bias.sym_sizes(), ". It needs [", outputs,
                    "].");
  check_count(bias, "bias", outputs);
}

// Symbolic sizes are left to the real kernel, so that the limit adds no guard.
void check_parameter(const OptionalTensor& parameter, const char* name, const Tensor& x) {
  if (is_given(parameter)) {
    checked_dtype(parameter->scalar_type(), name);
    check_same_device(*parameter, name, x, "the input");
    check_count(*parameter, name, column_count(x.sym_sizes()));
  }
}

void check_norm_input(const Tensor& x) {
  checked_dtype(x.scalar_type(), "x");
  const SymInt width = column_count(x.sym_sizes());
  TORCH_SYM_CHECK(width.sym_le(kWidestNorm) & (width % kNormWidthMultiple).sym_eq(0),
                  "the norm is ", width, " wide. Use torch's norm, unless that is a multiple of ",
                  kNormWidthMultiple, " up to ", kWidestNorm, ".");
}

void check_gemm_sides(c10::SymIntArrayRef sides) {
  for (const SymInt& side : sides) {
    TORCH_CHECK_VALUE(side.maybe_as_int().value_or(0) <= cuda::kLargestGemmSide,
                      "a side of the matrix product is ", side, ", past the limit of ",
                      cuda::kLargestGemmSide, ". Split the product.");
  }
}

void refuse_double_backward() {
  TORCH_CHECK_NOT_IMPLEMENTED(
      !c10::GradMode::is_enabled(),
      "FP8 layers do not support double backward (create_graph=True). Run this forward under "
      "torchfp8.autocast(enabled=False), or leave the layer unconverted.");
}

Tensor allocate(c10::SymIntArrayRef size, at::ScalarType dtype, const Tensor& beside) {
  if (!beside.is_cpu()) {
    return at::empty_symint(size, beside.options().dtype(dtype));
  }
  // Two dispatches would cost more than a small allocation.
  Tensor result = at::detail::empty_cpu(C10_AS_INTARRAYREF_SLOW(size), dtype);
  // Faulting in small pages would cost more than filling a large one. It is only advice.
  constexpr size_t kHugePage = size_t{2} << 20U;
  void* start = result.mutable_data_ptr();
  size_t bytes = result.nbytes();
  if (std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
  return result;
}

Tensor reshaped(Tensor owned, at::IntArrayRef size) {
  TORCH_INTERNAL_ASSERT(owned.is_contiguous() && c10::multiply_integers(size) <= owned.numel());
  owned.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  return owned;
}

at::ScalarType torch_dtype(Format format) {
  return format == Format::kE4M3 ? at::kFloat8_e4m3fn : at::kFloat8_e5m2;
}

at::ScalarType scale_dtype(const Scaling& scaling) {
  return scaling.is_mx() ? at::kByte : at::kFloat;
}

SymInt row_count(c10::SymIntArrayRef size) {
  SymInt rows = 1;
  for (size_t i = 0; i + 1 < size.size(); ++i) {
    rows *= size[i];
  }
  return rows;
}

SymInt column_count(c10::SymIntArrayRef size) { return size.empty() ? SymInt(1) : size.back(); }

MatrixView::MatrixView(const Tensor& x)
    : owner(x),
      matrix{.data = nullptr,
             .dtype = checked_dtype(x.scalar_type(), "x"),
             .rows = row_count(x.sym_sizes()).expect_int(),
             .columns = column_count(x.sym_sizes()).expect_int(),
             .row_stride = 0,
             .column_stride = 1} {
  matrix.row_stride = matrix.columns;
  if (!x.is_contiguous()) {
    owner = x.reshape({matrix.rows, matrix.columns});
    matrix.row_stride = owner.stride(0);
    matrix.column_stride = owner.stride(1);
  }
  matrix.data = owner.const_data_ptr();
}

StackView::StackView(at::TensorList parts) {
  const auto is_whole_blocks = [](const Tensor& x) {
    return x.size(0) > 0 && x.size(0) % kBlock == 0;
  };
  if (parts.size() == 1 || std::ranges::all_of(parts, is_whole_blocks)) {
    for (const Tensor& part : parts) {
      rows += bands.emplace_back(part).matrix.rows;
    }
    return;
  }
  const at::AutoDispatchBelowADInplaceOrView no_graph;
  rows = bands.emplace_back(at::cat(parts)).matrix.rows;
}

SymInt StackView::checked_height(at::TensorList parts) {
  TORCH_CHECK_VALUE(!parts.empty(), "the stack has no matrix. Pass at least one.");
  SymInt height = 0;
  for (const Tensor& part : parts) {
    checked_dtype(part.scalar_type(), "x");
    check_same_device(part, "a matrix of the stack", parts[0], "the first");
    TORCH_CHECK_VALUE(
        parts.size() == 1 || (part.dim() == 2 && part.scalar_type() == parts[0].scalar_type() &&
                              part.sym_size(1) == parts[0].sym_size(1)),
        "the stack has ", parts[0].sym_sizes(), " and ", part.sym_sizes(),
        ". Pass matrices of one width and dtype.");
    height += row_count(part.sym_sizes());
  }
  return height;
}

void StackView::for_each_band(QuantizeJob job,
                              c10::function_ref<void(const QuantizeJob&)> work) const {
  for (const MatrixView& band : bands) {
    job.x = band.matrix;
    job.rows_below = rows - job.rows_above - job.x.rows;
    work(oriented_for_memory(job));
    job.rows_above += job.x.rows;
  }
}

Parameter as_parameter(const Tensor& tensor) {
  if (!tensor.defined()) {
    return {};
  }
  return {.data = tensor.const_data_ptr(),
          .dtype = checked_dtype(tensor.scalar_type(), "parameter")};
}

Tensor packed(const Tensor& tensor) {
  TORCH_CHECK(!tensor.defined() || tensor.numel() == 0 || tensor.storage().nbytes() > 0,
              "a tensor's memory has been freed, as FSDP2 frees a weight that it has gathered. "
              "Read the module's parameter anew.");
  if (!tensor.defined() ||
      (tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0)) {
    return tensor;
  }
  return tensor.clone(at::MemoryFormat::Contiguous);
}

void Fp8::check(const char* name) const {
  TORCH_CHECK_TYPE(
      data.scalar_type() == torch_dtype(scaling.format) || data.scalar_type() == at::kByte, name,
      " is ", c10::getDtypeNames(data.scalar_type()).first, ", but its scaling is ",
      to_text(scaling), ". Pass what quantize returned, or its uint8 view.");
  TORCH_CHECK_VALUE(data.dim() == 2, name, " has shape ", data.sym_sizes(),
                    ". Pass the matrix that quantize returned.");
  for (const SymInt& side : data.sym_sizes()) {
    TORCH_SYM_CHECK((side % kPadding).sym_eq(0), name, " has shape ", data.sym_sizes(),
                    ". Pad both sides to multiples of 16 with zeros, as quantize does.");
  }
  TORCH_CHECK_TYPE(scale.scalar_type() == scale_dtype(scaling), "the scale of ", name, " is ",
                   c10::getDtypeNames(scale.scalar_type()).first, ". Use ",
                   c10::getDtypeNames(scale_dtype(scaling)).first, ".");
  check_same_device(scale, "the scale", data, name);
  // A symbolic count may be the same number in another form, and the real kernel checks it anyway.
  const auto count = scale_count(scaling, data.sym_size(0), data.sym_size(1)).maybe_as_int();
  if (count) {
    check_count(scale, "the scale", *count);
  }
}

Quantized Fp8::view() const {
  return {.data = readable<uint8_t>(data),
          .scale = readable<void>(scale),
          .scaling = scaling,
          .extent = {.lines = data.size(0), .depth = data.size(1)}};
}

}  // namespace torchfp8::ops
