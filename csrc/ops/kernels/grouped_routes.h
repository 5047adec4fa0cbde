// The ways to multiply for all experts. None depends on the device, so that a GPU's are tested on
// CPU tensors against a model of aten::_scaled_grouped_mm.
#pragma once

#include <c10/util/FunctionRef.h>

#include "cuda/grouped_route.h"
#include "ops/kernels/grouped.h"

namespace torchfp8::ops {

// grouped_scaled_mm's arguments. The operands are packed, and no side is empty.
struct GroupedProduct {
  Fp8 a;
  Fp8 b;
  Tensor table;
  int64_t groups;
  int64_t m;
  int64_t n;
  at::ScalarType out_dtype;
  bool fast_accum;
  bool transposes_b = false;  // Never for a scaling that the grouped GEMM takes.

  // Whether the groups lie along the depth, as a weight gradient's do.
  bool gives_stack() const { return b.data.dim() == 2; }
};

// The arguments of aten::_scaled_grouped_mm that we pass.
struct ScaledGroupedMm {
  Tensor self;
  Tensor mat2;
  Tensor scale_a;
  Tensor scale_b;
  Tensor offs;
  bool use_fast_accum;
};

struct GroupedGemmDevice {
  c10::Device where;
  cuda::Hardware hardware;
  c10::function_ref<Tensor(const ScaledGroupedMm&)> library;
  cuda::ModeVerdicts* verdicts;
  c10::function_ref<bool()> is_capturing;
};

// The first call that could take the grouped GEMM checks it. So a forward, its recomputation and a
// traced graph all get one answer, before any of them has multiplied.
bool takes_one_gemm(const GroupedGemmDevice& device, const cuda::GroupedGemm& gemm);
bool takes_one_gemm(c10::Device device, const cuda::GroupedGemm& gemm);

// Both return contiguous tensors. The first reads the table on the host.
Tensor multiply_each_expert(const GroupedProduct& product);
// Takes one grouped GEMM if `device` has it and gets it right, and otherwise warns once.
Tensor multiply_groups_on(const GroupedGemmDevice& device, const GroupedProduct& product);

}  // namespace torchfp8::ops
