// The rotary embedding's operators, forward and backward.
#include <ATen/core/LegacyTypeDispatch.h>

#include "ops/kernels/operators.h"
#include "ops/support/device.h"

namespace torchfp8::ops {
namespace {

void check_heads(at::TensorList heads) {
  TORCH_CHECK_VALUE(heads.size() == kRopeParts, "there are ", heads.size(),
                    " tensors of heads. Pass q, k and v.");
  const Tensor& q = heads[kQuery];
  checked_dtype(q.scalar_type(), "q");
  for (const Tensor& x : heads) {
    check_same_device(x, "k or v", q, "q");
    TORCH_CHECK_VALUE(x.dim() == 4 && x.scalar_type() == q.scalar_type(), "q is ", q.sym_sizes(),
                      ", and k or v is ", x.sym_sizes(),
                      ". Pass [sequences, length, heads, head_dim], in one dtype.");
    for (const int dim : {0, 1, 3}) {
      TORCH_SYM_CHECK(x.sym_size(dim).sym_eq(q.sym_size(dim)), "q is ", q.sym_sizes(),
                      ", and k or v is ", x.sym_sizes(), ". Only their heads may differ.");
    }
  }
  check_gemm_sides({q.sym_size(0) * q.sym_size(1), q.sym_size(2), heads[kKey].sym_size(2),
                    heads[kValue].sym_size(2)});
}

void check_rope(at::TensorList heads, const Tensor& cos, const Tensor& sin,
                at::TensorList norm_weights) {
  check_heads(heads);
  const Tensor& q = heads[kQuery];
  checked_dtype(cos.scalar_type(), "cos");
  check_same_device(cos, "cos", q, "q");
  check_alike(sin, "sin", cos, "cos");
  TORCH_CHECK_VALUE(cos.dim() == 3, "cos is ", cos.sym_sizes(),
                    ". Pass [sequences or 1, length, rotary_dim].");
  TORCH_SYM_CHECK((cos.sym_size(0).sym_eq(1) | cos.sym_size(0).sym_eq(q.sym_size(0))) &
                      cos.sym_size(1).sym_eq(q.sym_size(1)),
                  "cos is ", cos.sym_sizes(), " and q is ", q.sym_sizes(),
                  ". Pass [sequences or 1, length, rotary_dim].");
  const SymInt head_dim = q.sym_size(3);
  const SymInt rotary_dim = cos.sym_size(2);
  TORCH_SYM_CHECK((head_dim % kHeadMultiple).sym_eq(0) & (rotary_dim % kHeadMultiple).sym_eq(0) &
                      rotary_dim.sym_le(head_dim) & head_dim.sym_le(kWidestHead),
                  "heads are ", head_dim, " wide, of which ", rotary_dim,
                  " rotate. Both must be multiples of ", kHeadMultiple, " up to ", kWidestHead,
                  ".");
  TORCH_CHECK_VALUE(norm_weights.empty() || norm_weights.size() == 2, "there are ",
                    norm_weights.size(), " norm weights. Pass q's and k's, or none.");
  for (const Tensor& weight : norm_weights) {
    check_parameter(weight, "a norm's weight", q);
  }
}

template <class Pointer>
Heads<Pointer> heads_at(Pointer data, const Tensor& x) {
  return {data, x.stride(0), x.stride(1), x.stride(2)};
}

// A job, and whatever copies it reads.
class Launch {
 public:
  Launch(at::TensorList sources, at::TensorList targets, const Tensor& cos, const Tensor& sin,
         at::TensorList norm_weights, double epsilon)
      : job{.dtype = checked_dtype(sources[0].scalar_type(), "q"),
            .sequences = sources[0].size(0),
            .length = sources[0].size(1),
            .head_dim = static_cast<int>(sources[0].size(3)),
            .rotary_dim = static_cast<int>(cos.size(2)),
            .table_sequence_stride = cos.size(0) == 1 ? 0 : cos.size(1) * cos.size(2),
            .epsilon = static_cast<float>(epsilon)} {
    job.cos = as_parameter(owners_.emplace_back(packed(cos)));
    job.sin = as_parameter(owners_.emplace_back(packed(sin)));
    for (size_t name = 0; name < kRopeParts; ++name) {
      job.parts[name] = {.heads = static_cast<int>(sources[name].size(2)),
                         .source = readable_heads(sources[name]),
                         .target = heads_at(targets[name].mutable_data_ptr(), targets[name])};
      if (name < norm_weights.size()) {
        job.parts[name].norm_weight =
            as_parameter(owners_.emplace_back(packed(norm_weights[name])));
      }
    }
  }

  Heads<const void*> readable_heads(const Tensor& x) {
    const int64_t offsets = (x.stride(0) | x.stride(1) | x.stride(2)) * x.element_size();
    const bool in_vectors =
        x.stride(3) == 1 && (reinterpret_cast<uintptr_t>(x.const_data_ptr()) | offsets) % 16 == 0;
    const Tensor& owner = owners_.emplace_back(in_vectors ? x : packed(x));
    return heads_at(owner.const_data_ptr(), owner);
  }

  RopeJob job;

 private:
  std::vector<Tensor> owners_;
};

bool has_elements(at::TensorList heads) {
  return std::ranges::any_of(heads, [](const Tensor& x) { return x.numel() > 0; });
}

}  // namespace

std::vector<Tensor> rope_forward(at::TensorList heads, const Tensor& cos, const Tensor& sin,
                                 at::TensorList norm_weights, double epsilon) {
  check_rope(heads, cos, sin, norm_weights);
  std::vector<Tensor> results;
  for (const Tensor& x : heads) {
    results.push_back(allocate(x.sym_sizes(), x.scalar_type(), x));
  }
  on_device(cos.device(), [&](const Kernels& kernels) {
    if (has_elements(heads)) {
      kernels.rope(Launch(heads, results, cos, sin, norm_weights, epsilon).job);
    }
  });
  return results;
}

std::tuple<Tensor, OptionalTensor> rope_backward(at::TensorList grads, const Tensor& cos,
                                                 const Tensor& sin, at::TensorList norm_weights,
                                                 double epsilon, at::TensorList norm_inputs) {
  check_rope(grads, cos, sin, norm_weights);
  TORCH_CHECK_VALUE(norm_inputs.size() == norm_weights.size(), "there are ", norm_inputs.size(),
                    " inputs of norms. Pass one for each weight.");
  for (size_t name = 0; name < norm_inputs.size(); ++name) {
    check_alike(norm_inputs[name], "a norm's input", grads[name], "its gradient");
  }
  const Tensor& q = grads[kQuery];
  const std::array counts{q.sym_size(2), grads[kKey].sym_size(2), grads[kValue].sym_size(2)};
  const Tensor result =
      allocate({q.sym_size(0), q.sym_size(1), counts[0] + counts[1] + counts[2], q.sym_size(3)},
               q.scalar_type(), q);
  Tensor grad_weights;
  if (!norm_weights.empty()) {
    grad_weights = allocate({2, q.sym_size(3)}, at::kFloat, q);
  }
  on_device(q.device(), [&](const Kernels& kernels) {
    if (!has_elements(grads)) {
      grad_weights = grad_weights.defined() ? grad_weights.zero_() : grad_weights;
      return;
    }
    const at::AutoDispatchBelowADInplaceOrView no_views;
    Launch launch(grads, result.split_with_sizes_symint(counts, 2), cos, sin, norm_weights,
                  epsilon);
    launch.job.is_backward = true;
    for (size_t name = 0; name < norm_inputs.size(); ++name) {
      launch.job.parts[name].norm_input = launch.readable_heads(norm_inputs[name]);
    }
    Tensor shares;
    if (grad_weights.defined()) {
      shares = allocate({kernels.rope_shares(launch.job), 2, q.size(3)}, at::kFloat, q);
      launch.job.grad_weight_shares = writable<float>(shares);
    }
    kernels.rope(launch.job);
    grad_weights = shares.defined() ? shares.sum(0) : grad_weights;
  });
  return {result, if_defined(grad_weights)};
}

}  // namespace torchfp8::ops
