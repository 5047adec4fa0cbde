// The experts' products: their routes, and the operators.
#include "ops/kernels/grouped_routes.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_scaled_grouped_mm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include "ops/kernels/mode_check.h"
#include "ops/support/device.h"

namespace torchfp8::ops {
namespace {

using cuda::Verdict;

// Each of these is one group's share of a cast, as `quantize` would have returned it.
Fp8 rowwise_tokens(const Fp8& all, const Group& group) {
  const int64_t lines = group.padded_rows();  // The products of those past its own are dropped.
  const int64_t width = all.data.size(1);
  return {.data = all.data.narrow(0, group.first_row, lines),
          .scale = all.scale.narrow(0, group.first_rowwise_scale(all.scaling, width),
                                    scale_count(all.scaling, lines, width)),
          .scaling = all.scaling};
}

Fp8 colwise_tokens(const Fp8& all, const Group& group) {
  const int64_t depth = group.padded_rows();
  const int64_t width = all.data.size(0);
  return {.data = all.data.narrow(1, group.first_depth, depth),
          .scale = all.scale.narrow(0, group.first_colwise_scale(all.scaling, width),
                                    scale_count(all.scaling, width, depth)),
          .scaling = all.scaling};
}

Fp8 matrix_of_stack(const Fp8& all, const Group& group, bool transposes) {
  Fp8 own{.data = all.data[group.index], .scale = all.scale[group.index], .scaling = all.scaling};
  if (transposes) {
    std::tie(own.data, own.scale) = transpose(own.data, own.scale, to_text(own.scaling), {});
  }
  return own;
}

// Has `fill(group, its part of out)` write each part that has tokens, and clears the rest.
template <class Fill>
Tensor for_each_expert(Tensor out, const Tensor& table, int64_t groups, const Fill& fill) {
  const Tensor on_host = checked_on_host(table, groups);
  const auto view = table_view(on_host, groups);
  const bool is_stack = out.dim() == 3;
  for (int32_t index = 0; index < groups; ++index) {
    const Group group = view[index];
    if (group.rows > 0) {
      fill(group, is_stack ? out[index] : out.narrow(0, group.first_row, group.rows));
    } else if (is_stack) {
      out[index].zero_();
    }
  }
  if (!is_stack) {
    out.slice(0, view.sums(kRowSum)[groups]).zero_();
  }
  return out;
}

// The same bytes, in the shape and dtype that the grouped GEMM asks for.
Tensor scales_for_library(const Fp8& operand, int64_t lines, bool is_colwise) {
  const bool is_stack = operand.data.dim() == 3;
  if (!operand.scaling.is_mx()) {
    return is_stack || is_colwise ? operand.scale : operand.scale.narrow(0, 0, lines);
  }
  Tensor exponents = operand.scale.view(at::kFloat8_e8m0fnu);
  if (is_stack) {
    return exponents;
  }
  return is_colwise ? exponents.view({round_up(lines, kBlock), -1})
                    : exponents.view({-1, ceil_div(operand.data.size(1), kBlock) * (kBlock / 32)});
}

// The left operand of a weight's gradient, as Note [The spilling tile] wants it. Only a cast that
// was made shorter, such as one that forward saved, takes a copy.
Tensor lengthened(const GroupedProduct& product) {
  const Tensor& data = product.a.data;
  const int64_t depth =
      cuda::depth_against_spills({product.a.scaling, product.b.scaling, product.fast_accum},
                                 product.m, product.n, product.groups);
  if (data.size(1) >= depth) {
    return data;
  }
  Tensor longer = allocate({data.size(0), depth}, data.scalar_type(), data);
  // As words, since torch copies strided bytes one by one.
  longer.narrow(1, 0, data.size(1)).view(at::kLong).copy_(data.view(at::kLong));
  return longer;
}

Tensor multiply_in_one_gemm(const GroupedGemmDevice& device, const GroupedProduct& product) {
  const bool gives_stack = product.gives_stack();
  const Tensor a = gives_stack ? lengthened(product) : product.a.data.narrow(0, 0, product.m);
  const int64_t ends = ((gives_stack ? kDepthSum : kRowSum) * (product.groups + 1)) + 1;
  const Tensor out = device.library(
      {.self = a,
       .mat2 = product.b.data.mT(),
       .scale_a = scales_for_library(product.a, a.size(0), gives_stack),
       .scale_b = scales_for_library(product.b, product.b.data.size(-2), gives_stack),
       .offs = product.table.narrow(0, ends, product.groups),
       .use_fast_accum = product.fast_accum && !product.a.scaling.is_mx()});
  if (!gives_stack) {
    TORCH_INTERNAL_ASSERT(out.is_contiguous() && out.scalar_type() == at::kBFloat16);
    on_device(out.device(), [&](const Kernels& kernels) {
      kernels.fill_spare_rows({.table = table_view(product.table, product.groups),
                               .values = writable<uint16_t>(out),
                               .rows = out.size(0),
                               .width = out.size(1)});
    });
  }
  return out.narrow(-2, 0, product.m).narrow(-1, 0, product.n).to(product.out_dtype).contiguous();
}

// Holds both forms of the grouped GEMM against one GEMM for each expert. It waits for the device.
Verdict check_grouped_gemm(const GroupedGemmDevice& device, const Scaling& scaling) {
  // The caller may be under a tracer or a checkpoint's mode, and these tensors must be real.
  const c10::impl::ForceDispatchKeyGuard no_modes(c10::default_included_set,
                                                  c10::default_excluded_set | c10::python_ks);
  // An idle group, a single row, more than a band, and spare rows.
  constexpr std::array kEnds{0, 1, 198, 198, 328};
  constexpr int64_t kGroups = kEnds.size();
  constexpr int64_t kRows = 333;
  constexpr int64_t kOutputs = 144;
  constexpr int64_t kInputs = 160;
  constexpr double kTolerance = 0x1p-7;  // Each side is rounded to bf16.
  const c10::Device where = device.where;
  const Tensor ends = at::empty({kGroups}, at::TensorOptions(at::kCPU).dtype(at::kInt));
  std::ranges::copy(kEnds, writable<int32_t>(ends));
  const Tensor table = group_table(ends.to(where), kRows);
  std::minstd_rand random(cuda::kGroupedMode);
  const int64_t left_depth = scaling.tile.is_row() ? kGroups * kBlock : 0;  // Past the right one's.
  const auto cast = [&](const Tensor& x, bool is_colwise, int64_t least_depth = 0) {
    const auto [rows, rows_scale, columns, columns_scale] =
        grouped_quantize(x.to(where), x.dim() == 2 ? OptionalTensor(table) : std::nullopt, kGroups,
                         to_text(scaling), to_text(scaling), {}, least_depth);
    return Fp8{.data = or_undefined(is_colwise ? columns : rows),
               .scale = or_undefined(is_colwise ? columns_scale : rows_scale),
               .scaling = scaling};
  };
  for (const bool gives_stack : {false, true}) {
    const Tensor b =
        gives_stack
            ? check_sample(kRows, kOutputs, random)
            : check_sample(kGroups * kOutputs, kInputs, random).view({kGroups, kOutputs, kInputs});
    const GroupedProduct product{
        .a = cast(check_sample(kRows, kInputs, random), gives_stack, left_depth),
        .b = cast(b, gives_stack),
        .table = table,
        .groups = kGroups,
        .m = gives_stack ? kInputs : kRows,
        .n = kOutputs,
        .out_dtype = at::kFloat,
        .fast_accum = !gives_stack};
    Tensor result;
    try {
      result = multiply_in_one_gemm(device, product);
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error&) {  // Some builds of torch lack the kernel.
      return Verdict::kRefused;
    }
    const Tensor expected = multiply_each_expert(product);
    if (!result.sub(expected).norm().le(expected.norm().mul(kTolerance)).item<bool>()) {
      return Verdict::kWrong;
    }
  }
  return Verdict::kRight;
}

template <class Use>
auto with_gpu(c10::Device device, const Use& use) {
  const auto library = [](const ScaledGroupedMm& call) {
    return at::_scaled_grouped_mm(call.self, call.mat2, call.scale_a, call.scale_b, call.offs, {},
                                  {}, at::kBFloat16, call.use_fast_accum);
  };
  return use({.where = device,
              .hardware = hardware_of(device),
              .library = library,
              .verdicts = &verdicts_of(device),
              .is_capturing = [&] { return is_capturing(device); }});
}

void check_table(const Tensor& table, const SymInt& groups) {
  TORCH_CHECK_TYPE(table.scalar_type() == at::kInt && table.dim() == 1 && table.is_contiguous(),
                   "the table is not one that _group_table returned.");
  TORCH_SYM_CHECK(groups.sym_ge(1) & table.sym_numel().sym_ge(group_table_size(SymInt(0), groups)),
                  "the table is not one of ", groups, " groups.");
}

}  // namespace

Tensor multiply_each_expert(const GroupedProduct& product) {
  const auto multiply = [&](const Fp8& a, const Fp8& b, int64_t m) {
    return scaled_mm(a.data, a.scale, to_text(a.scaling), b.data, b.scale, to_text(b.scaling),
                     {m, product.n}, {}, product.out_dtype, product.fast_accum);
  };
  if (product.gives_stack()) {
    return for_each_expert(
        allocate({product.groups, product.m, product.n}, product.out_dtype, product.a.data),
        product.table, product.groups, [&](const Group& group, const Tensor& out) {
          out.copy_(multiply(colwise_tokens(product.a, group), colwise_tokens(product.b, group),
                             product.m));
        });
  }
  return for_each_expert(
      allocate({product.m, product.n}, product.out_dtype, product.a.data), product.table,
      product.groups, [&](const Group& group, const Tensor& out) {
        out.copy_(multiply(rowwise_tokens(product.a, group),
                           matrix_of_stack(product.b, group, product.transposes_b),
                           group.padded_rows())
                      .narrow(0, 0, group.rows));
      });
}

bool takes_one_gemm(const GroupedGemmDevice& device, const cuda::GroupedGemm& gemm) {
  auto& verdict = (*device.verdicts)[cuda::kGroupedMode];
  // As for cuBLASLt's modes, a capture puts the check off until the next call outside one.
  if (cuda::has_grouped_gemm(device.hardware, gemm) && verdict == Verdict::kUnchecked &&
      !device.is_capturing()) {
    verdict = check_grouped_gemm(device, gemm.a);
    if (cuda::has_failed(verdict)) {
      TORCH_WARN("torchfp8: torch's grouped GEMM ",
                 verdict == Verdict::kWrong ? "gave a wrong result for" : "refused",
                 " a test product, so each expert takes a GEMM of its own, which is slower.");
    }
  }
  return cuda::trusts_grouped_gemm(device.hardware, *device.verdicts, gemm);
}

bool takes_one_gemm(c10::Device device, const cuda::GroupedGemm& gemm) {
  return with_gpu(device, [&](const GroupedGemmDevice& gpu) { return takes_one_gemm(gpu, gemm); });
}

Tensor multiply_groups_on(const GroupedGemmDevice& device, const GroupedProduct& product) {
  const cuda::GroupedGemm gemm{.a = product.a.scaling,
                               .b = product.b.scaling,
                               .groups = product.groups,
                               .depth = product.a.data.size(1)};
  if (!cuda::has_grouped_gemm(device.hardware, gemm)) {
    TORCH_WARN_ONCE("torchfp8: sm_", device.hardware.capability, " has no grouped GEMM for ",
                    to_text(gemm.a), " x ", to_text(gemm.b),
                    " at this size, so each expert takes a GEMM of its own, after a wait for the "
                    "device. torchfp8.summary(model) lists each layer's route.");
    return multiply_each_expert(product);
  }
  const bool has_table = product.table.device() == product.a.data.device();
  return takes_one_gemm(device, gemm) && has_table ? multiply_in_one_gemm(device, product)
                                                   : multiply_each_expert(product);
}

Tensor grouped_scaled_mm(const Tensor& a_data, const Tensor& a_scale, std::string_view a_scaling,
                         const Tensor& b_data, const Tensor& b_scale, std::string_view b_scaling,
                         const Tensor& table, c10::SymIntArrayRef size, at::ScalarType out_dtype,
                         bool fast_accum, bool transposes_b) {
  checked_dtype(out_dtype, "out_dtype");
  const bool gives_stack = size.size() == 3;
  TORCH_CHECK_VALUE(!transposes_b || (!gives_stack && parse_scaling(b_scaling).tile.is_square()),
                    "transposes_b is for a stack with square tiles, and b has ", b_scaling, ".");
  TORCH_CHECK_VALUE((gives_stack || size.size() == 2) && a_data.dim() == 2 &&
                        b_data.dim() == (gives_stack ? 2 : 3),
                    "a is ", a_data.sym_sizes(), ", b is ", b_data.sym_sizes(), " and size is ",
                    size,
                    ". Pass what _grouped_quantize returned, and the unpadded size of the result.");
  const SymInt groups = gives_stack ? size[0] : b_data.sym_size(0);
  check_table(table, groups);
  const at::TensorOptions options = a_data.options().dtype(out_dtype);
  if (a_data.is_meta()) {
    return at::empty_symint(size, options);
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::AutoDispatchBelowADInplaceOrView no_views;  // Callers may write into the result.
  const auto operand = [](const Tensor& data, const Tensor& scale, std::string_view text) {
    const Scaling scaling = parse_scaling(text);
    return Fp8{data.view(torch_dtype(scaling.format)), scale, scaling}.pack();
  };
  if (a_data.numel() == 0 || b_data.numel() == 0 || row_count(size) == 0) {
    return at::empty_symint(size, options).zero_();
  }
  const GroupedProduct product{.a = operand(a_data, a_scale, a_scaling),
                               .b = operand(b_data, b_scale, b_scaling),
                               .table = table,
                               .groups = groups.expect_int(),
                               .m = size[size.size() - 2].expect_int(),
                               .n = size.back().expect_int(),
                               .out_dtype = out_dtype,
                               .fast_accum = fast_accum,
                               .transposes_b = transposes_b};
  const c10::Device device = a_data.device();
  if (device.is_cpu()) {
    return multiply_each_expert(product);
  }
  return with_gpu(device,
                  [&](const GroupedGemmDevice& gpu) { return multiply_groups_on(gpu, product); });
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher passes a SymInt by value.
Tensor grouped_mm(const Tensor& a, const Tensor& b, const Tensor& table, SymInt groups) {
  const bool gives_stack = b.dim() == 2;
  TORCH_CHECK_VALUE(a.dim() == 2 && (gives_stack || b.dim() == 3), "a is ", a.sym_sizes(),
                    " and b is ", b.sym_sizes(), ". Pass a matrix, and a matrix or a stack.");
  check_table(table, groups);
  Tensor result = gives_stack ? allocate({groups, a.sym_size(1), b.sym_size(1)}, a.scalar_type(), a)
                              : allocate({a.sym_size(0), b.sym_size(1)}, a.scalar_type(), a);
  if (a.is_meta()) {
    return result;
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::AutoDispatchBelowADInplaceOrView no_views;
  return for_each_expert(result, table, groups.expect_int(), [&](const Group& group, Tensor out) {
    const Tensor own = a.narrow(0, group.first_row, group.rows);
    const Tensor left = gives_stack ? own.t() : own;
    const Tensor right =
        gives_stack ? b.narrow(0, group.first_row, group.rows) : b[group.index].t();
    if (out.is_cpu() && out.element_size() == 2) {
      // For 16 bits, oneDNN keeps a kernel of half a megabyte for each count of rows that it sees.
      out.copy_(at::mm(left.to(at::kFloat), right.to(at::kFloat)));
    } else {
      at::mm_out(out, left, right);
    }
  });
}

}  // namespace torchfp8::ops
