// The rotary embedding's autograd Function. It takes the projections' packed output as it lies, and
// gives its gradient in one piece.
#include "ops/autograd/saved.h"
#include "ops/kernels/operators.h"
#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Rope {
  Tensor cos;
  Tensor sin;
  double epsilon = 0;
  SymInt head_dim;
  SymInt query_heads;
  SymInt key_heads;
  variable_list sources;  // q, k and v, or one tensor that has them side by side.
  variable_list norm_weights;

  variable_list split(const Tensor& packed_heads) const {
    const SymInt rest = packed_heads.sym_size(2) - query_heads - key_heads;
    return packed_heads.split_with_sizes_symint({query_heads, key_heads, rest}, 2);
  }

  variable_list heads() const {
    variable_list result;
    for (const Tensor& source : sources) {
      result.push_back(source.unflatten_symint(2, {source.sym_size(2) / head_dim, head_dim}));
    }
    return result.size() == 1 ? split(result[0]) : result;
  }

  template <class Archive>
  void archive(Archive& state) {
    state.held(epsilon, head_dim, query_heads, key_heads);
    state.saved(cos, sin);
    state.length(sources);
    state.length(norm_weights);
    for (variable_list* list : {&sources, &norm_weights}) {
      for (size_t i = 0; !norm_weights.empty() && i < list->size(); ++i) {
        state.saved((*list)[i]);
      }
    }
  }
};

// Its tensors are the sources, then the norms' weights.
struct FusedRope : torch::autograd::Function<FusedRope> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* context, at::TensorList /*tensors*/, Rope* rope) {
    StateWriter state;
    rope->archive(state);
    state.finish(context);
    return dispatch<rope_forward>("torchfp8::_rope_forward", rope->heads(), rope->cos, rope->sin,
                                  rope->norm_weights, rope->epsilon);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    refuse_double_backward();
    StateReader state(context);
    Rope rope;
    rope.archive(state);
    variable_list norm_inputs = rope.norm_weights.empty() ? variable_list() : rope.heads();
    norm_inputs.resize(rope.norm_weights.size());
    const auto [packed_grad, grad_weights] =
        dispatch<rope_backward>("torchfp8::_rope_backward", grads, rope.cos, rope.sin,
                                rope.norm_weights, rope.epsilon, norm_inputs);
    variable_list result =
        rope.sources.size() == 1 ? variable_list{packed_grad} : rope.split(packed_grad);
    for (Tensor& grad : result) {
      grad = grad.flatten(2);
    }
    for (int64_t i = 0; i < std::ssize(rope.norm_weights); ++i) {
      result.push_back(or_undefined(grad_weights)[i].to(rope.norm_weights[i].scalar_type()));
    }
    result.emplace_back();
    return result;
  }
};

// `sources` are [sequences, length, features]. The results are q, k and v, each contiguous as
// [sequences, length, heads, head_dim]. The tables get no gradient.
variable_list rope(at::TensorList sources, SymInt head_dim, SymInt query_heads, SymInt key_heads,
                   const Tensor& cos, const Tensor& sin, at::TensorList norm_weights,
                   double epsilon) {
  TORCH_CHECK_VALUE(head_dim > 0 && (sources.size() == 1 || sources.size() == 3), "there are ",
                    sources.size(), " sources, with heads of ", head_dim,
                    ". Pass q, k and v, or one tensor of all three, and a positive width.");
  TORCH_CHECK_VALUE(!at::GradMode::is_enabled() || !(cos.requires_grad() || sin.requires_grad()),
                    "cos or sin needs a gradient. Rotate with torch's operators.");
  Rope call{cos,
            sin,
            epsilon,
            std::move(head_dim),
            std::move(query_heads),
            std::move(key_heads),
            sources.vec(),
            norm_weights.vec()};
  variable_list tensors = call.sources;
  tensors.insert(tensors.end(), norm_weights.begin(), norm_weights.end());
  return FusedRope::apply(at::TensorList(tensors), &call);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  define_composite(library,
                   "_rope(Tensor[] sources, SymInt head_dim, SymInt query_heads, SymInt key_heads, "
                   "Tensor cos, Tensor sin, Tensor[] norm_weights, float epsilon) -> Tensor[]",
                   TORCH_FN(rope));
}

}  // namespace torchfp8::ops
