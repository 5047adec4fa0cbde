// The schemas of the kernels' operators. Those whose names start with an underscore are private.
// Each file of autograd/ registers its own.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "ops/kernels/activation.h"
#include "ops/kernels/grouped.h"
#include "ops/kernels/operators.h"

namespace torchfp8::ops {
namespace {

void register_kernels(torch::Library& library) {
  library.impl("amax", TORCH_FN(amax));
  library.impl("scale", TORCH_FN(scale));
  library.impl("cast", TORCH_FN(cast));
  library.impl("quantize", TORCH_FN(quantize));
  library.impl("scaled_mm", TORCH_FN(scaled_mm));
  library.impl("_add_scaled_mm", TORCH_FN(add_scaled_mm));
  library.impl("_amax_candidates", TORCH_FN(amax_candidates));
  library.impl("_line_amax", TORCH_FN(line_amax));
  library.impl("_scaled_addmm", TORCH_FN(scaled_addmm));
  library.impl("_stack_amax_candidates", TORCH_FN(stack_amax_candidates));
  library.impl("_stack_line_amax", TORCH_FN(stack_line_amax));
  library.impl("_stack_quantize", TORCH_FN(stack_quantize));
  library.impl("_norm_quantize", TORCH_FN(norm_quantize));
  library.impl("_rope_forward", TORCH_FN(rope_forward));
  library.impl("_rope_backward", TORCH_FN(rope_backward));
  library.impl("_transpose", TORCH_FN(transpose));
  library.impl("_dequantize", TORCH_FN(dequantize));
  library.impl("_round_weight", TORCH_FN(round_weight));
  library.impl("_pack_scale", TORCH_FN(pack_scale));
  library.impl("_unpack_scale", TORCH_FN(unpack_scale));
  library.impl("_group_table", TORCH_FN(group_table));
  library.impl("_grouped_line_amax", TORCH_FN(grouped_line_amax));
  library.impl("_grouped_quantize", TORCH_FN(grouped_quantize));
  library.impl("_sum_rows", TORCH_FN(sum_rows));
  library.impl("_requantize", TORCH_FN(requantize));
  library.impl("_gate_forward", TORCH_FN(gate_forward));
  library.impl("_gate_backward", TORCH_FN(gate_backward));
  library.impl("_grouped_scaled_mm", TORCH_FN(grouped_scaled_mm));
  library.impl("_grouped_scaled_mm.one_gemm", TORCH_FN(grouped_scaled_mm));
  library.impl("_grouped_mm", TORCH_FN(grouped_mm));
  library.impl("_advance_history", TORCH_FN(advance_history));
  library.impl("_advance_histories", TORCH_FN(advance_histories));
  library.impl("_record_amaxes", TORCH_FN(record_amaxes));
  library.impl("_norm_forward", TORCH_FN(norm_forward));
  library.impl("_norm_backward", TORCH_FN(norm_backward));
  library.impl("_activation_forward", TORCH_FN(activation_forward));
  library.impl("_activation_backward", TORCH_FN(activation_backward));
}

}  // namespace

TORCH_LIBRARY(torchfp8, library) {
  const std::vector tags{at::Tag::pt2_compliant_tag};
  for (const char* schema : {
           "amax(Tensor x, int[2] tile=[0, 0]) -> Tensor",
           "scale(Tensor amax, str scaling='e4m3/0x0/none') -> (Tensor scale, Tensor multiplier)",
           "cast(Tensor x, Tensor multiplier, str scaling='e4m3/0x0/none') -> Tensor",
           "quantize(Tensor x, str? rows='e4m3/0x0/none', str? columns=None, "
           "Tensor? rows_amax=None, Tensor? columns_amax=None, bool block_amax=False, "
           "bool column_sums=False) -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
           "scaled_mm(Tensor a, Tensor a_scale, str a_scaling, Tensor b, Tensor b_scale, "
           "str b_scaling, SymInt[] size, Tensor? bias=None, ScalarType out_dtype=float, "
           "bool fast_accum=False) -> Tensor",
           "_add_scaled_mm(Tensor(a!) sum, Tensor a, Tensor a_scale, str a_scaling, Tensor b, "
           "Tensor b_scale, str b_scaling, bool fast_accum=False) -> ()",
           "_amax_candidates(Tensor x, Tensor? step=None, int operand=0) -> Tensor",
           "_line_amax(Tensor x) -> Tensor",
           "_scaled_addmm(Tensor addend, Tensor a, Tensor a_scale, str a_scaling, Tensor b, "
           "Tensor b_scale, str b_scaling, bool fast_accum=False) -> Tensor",
           "_stack_amax_candidates(Tensor[] stack, Tensor? step=None, int operand=0) -> Tensor",
           "_stack_line_amax(Tensor[] stack) -> Tensor",
           "_stack_quantize(Tensor[] stack, str? rows, str? columns, Tensor? rows_amax=None, "
           "Tensor? columns_amax=None, bool block_amax=False) "
           "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
           "_norm_quantize(Tensor x, Tensor statistics, Tensor? weight, Tensor? bias, "
           "ScalarType normalized_dtype, str scaling, bool transposes, Tensor? amax, "
           "Tensor? step=None) -> (Tensor, Tensor)",
           "_rope_forward(Tensor[] heads, Tensor cos, Tensor sin, Tensor[] norm_weights, "
           "float epsilon) -> Tensor[]",
           "_rope_backward(Tensor[] grads, Tensor cos, Tensor sin, Tensor[] norm_weights, "
           "float epsilon, Tensor[] norm_inputs) -> (Tensor, Tensor?)",
           "_transpose(Tensor data, Tensor scale, str scaling, Tensor? after=None) "
           "-> (Tensor, Tensor)",
           "_dequantize(Tensor data, Tensor scale, str scaling, ScalarType dtype) -> Tensor",
           "_round_weight(Tensor x, str scaling, Tensor? old_scale=None, Tensor? amax=None) -> "
           "(Tensor, Tensor)",
           "_pack_scale(Tensor grid, str scaling) -> Tensor",
           "_unpack_scale(Tensor scale, str scaling, SymInt rows, SymInt columns) -> Tensor",
           "_group_table(Tensor offsets, SymInt rows) -> Tensor",
           "_grouped_line_amax(Tensor x, Tensor? table, SymInt groups) -> Tensor",
           "_grouped_quantize(Tensor x, Tensor? table, SymInt groups, str? rows, str? columns, "
           "Tensor? lines=None, int least_depth=0) -> (Tensor?, Tensor?, Tensor?, Tensor?)",
           "_sum_rows(Tensor x, Tensor rows_of_token) -> Tensor",
           "_requantize(Tensor data, Tensor scale, str scaling, SymInt[] size, str target, "
           "bool transposes, Tensor? after=None) -> (Tensor, Tensor)",
           "_gate_forward(Tensor gate_up, Tensor? bias, Tensor? row_weights, Tensor table, "
           "SymInt groups, str gate, bool values, str? rows, str? columns) "
           "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
           "_gate_backward(Tensor grad, Tensor saved, Tensor saved_scale, Tensor? bias, "
           "Tensor? row_weights, Tensor table, SymInt groups, str gate, bool values, str? rows, "
           "str? columns, int least_depth=0) "
           "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
           "_advance_history(Tensor(a!) history, Tensor(b!) seen, Tensor pending, "
           "bool most_recent, float margin) -> Tensor",
           "_advance_histories(Tensor(a!)[] histories, Tensor(b!)[] seen, Tensor[] pendings, "
           "bool most_recent, float margin, int sharing) -> Tensor",
           "_record_amaxes(Tensor(a!)[] pendings, Tensor[] steps, Tensor?[] measured) -> ()",
           "_norm_forward(Tensor x, Tensor? weight, Tensor? bias, float epsilon, bool centered, "
           "ScalarType normalized_dtype, str report, bool writes=True, Tensor? residual=None) "
           "-> (Tensor?, Tensor, Tensor?)",
           "_norm_backward(Tensor grad, Tensor x, Tensor? weight, Tensor statistics, "
           "bool centered, bool for_weight, bool for_bias, Tensor? grad_residual=None) "
           "-> (Tensor, Tensor?, Tensor?)",
           "_activation_forward(Tensor gate, Tensor? up, str activation, str hidden, bool saves, "
           "Tensor? step=None) -> Tensor[]",
           "_activation_backward(Tensor grad, Tensor gate, Tensor? gate_scale, Tensor? up, "
           "Tensor? up_scale, str activation, bool packed, str grad_gate, str grad_up, str hidden, "
           "Tensor? gate_step=None, Tensor? up_step=None, Tensor? hidden_step=None) -> Tensor[]",
       }) {
    library.def(schema, tags);
  }
  // A GEMM for each expert reads the table on the host, so Inductor must keep it out of CUDA
  // graphs. `one_gemm` is the same kernel, for a graph that was traced where the grouped GEMM
  // serves.
  const std::vector reads_on_host{at::Tag::pt2_compliant_tag, at::Tag::cudagraph_unsafe};
  const std::string signature =
      "(Tensor a, Tensor a_scale, str a_scaling, Tensor b, Tensor b_scale, str b_scaling, "
      "Tensor table, SymInt[] size, ScalarType out_dtype, bool fast_accum, bool "
      "transposes_b=False) -> Tensor";
  library.def(("_grouped_scaled_mm" + signature).c_str(), reads_on_host);
  library.def(("_grouped_scaled_mm.one_gemm" + signature).c_str(), tags);
  library.def("_grouped_mm(Tensor a, Tensor b, Tensor table, SymInt groups) -> Tensor",
              reads_on_host);
}

TORCH_LIBRARY_IMPL(torchfp8, CPU, library) { register_kernels(library); }
TORCH_LIBRARY_IMPL(torchfp8, CUDA, library) { register_kernels(library); }
TORCH_LIBRARY_IMPL(torchfp8, Meta, library) { register_kernels(library); }

TORCH_LIBRARY_IMPL(torchfp8, Autograd, library) {
  // These have no gradient of their own.
  for (const char* name :
       {"amax", "scale", "cast", "quantize", "_amax_candidates", "_line_amax", "_transpose",
        "_dequantize", "_pack_scale", "_unpack_scale", "_advance_history", "_advance_histories",
        "_record_amaxes", "_norm_forward", "_norm_backward", "_activation_forward",
        "_activation_backward", "_add_scaled_mm"}) {
    library.impl(name, torch::CppFunction::makeFallthrough());
  }
  for (const char* name :
       {"_group_table", "_grouped_line_amax", "_grouped_quantize", "_grouped_scaled_mm",
        "_grouped_scaled_mm.one_gemm", "_grouped_mm", "_round_weight"}) {
    library.impl(name, torch::CppFunction::makeFallthrough());
  }
  for (const char* name : {"_scaled_addmm", "_stack_amax_candidates", "_stack_line_amax",
                           "_stack_quantize", "_norm_quantize", "_rope_forward", "_rope_backward",
                           "_sum_rows", "_requantize", "_gate_forward", "_gate_backward"}) {
    library.impl(name, torch::CppFunction::makeFallthrough());
  }
  // A bias would expect one, so backward raises.
  library.impl("scaled_mm", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace torchfp8::ops
