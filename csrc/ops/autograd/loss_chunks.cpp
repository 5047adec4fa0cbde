#include "ops/autograd/loss_chunks.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/mm.h>
#include <torch/library.h>

#include <span>

#include "ops/support/device.h"

namespace torchfp8::ops {
namespace {

// Each chunk reads and writes the weight's whole fp32 gradient, which a GPU hides behind the GEMM
// only with thousands of tokens. A small vocabulary takes more of them, to spare launches.
int64_t chunk_length(int64_t tokens, int64_t classes, bool on_gpu) {
  const int64_t longest = on_gpu ? std::max<int64_t>(4096, (int64_t{1} << 27) / classes)
                                 : std::max<int64_t>(256, (int64_t{1} << 22) / classes);
  const int64_t chunks = std::max<int64_t>(1, (tokens + longest - 1) / longest);
  return round_up((tokens + chunks - 1) / chunks, kBlock);
}

// A GPU cannot raise without a wait, so it stops at an assertion, as torch's own loss does.
void check_labels(const Tensor& labels, int64_t classes, int64_t ignore_index) {
  if (!labels.is_cpu()) {
    const Tensor is_class = labels.clamp(0, classes - 1).eq(labels);
    at::_assert_async(is_class.logical_or(labels.eq(ignore_index)).all(),
                      "torchfp8: a label is neither a row of the weight nor ignore_index.");
    return;
  }
  for (const int64_t label : std::span(readable<int64_t>(labels), labels.numel())) {
    TORCH_CHECK_INDEX(label == ignore_index || (label >= 0 && label < classes), "a label is ",
                      label, ", and the weight has ", classes, " rows. Use 0 to ", classes - 1,
                      ", or ignore_index, which is ", ignore_index, ".");
  }
}

// Only CUDA multiplies 16-bit matrices into fp32.
Tensor as_factor(const Tensor& x, at::ScalarType dtype) {
  return x.is_cuda() ? x.to(dtype) : x.to(at::kFloat);
}

// sums = a @ b + (keep ? sums : 0), for factors from as_factor().
void add_product(Tensor sums, const Tensor& a, const Tensor& b, bool keep) {
  if (a.scalar_type() == at::kFloat) {
    sums.addmm_(a, b, keep ? 1 : 0);
  } else {
    at::addmm_out(sums, sums, a, b, at::kFloat, keep ? 1 : 0);
  }
}

// A range of tokens.
struct Chunk {
  int64_t first;
  int64_t count;

  Tensor of(const Tensor& x) const { return x.defined() ? x.narrow(0, first, count) : x; }
};

struct Head {
  Tensor hidden;
  Tensor weight;
  Tensor bias;
  Tensor labels;
  Fp8 weight_rowwise;
  Fp8 weight_colwise;
  Tensor mean_row;
  Tensor centred_hidden;
  Tensor offsets;
  int64_t ignore_index;
  float softcap;
  Recipe recipe;
  LayerCasts casts;
  at::ScalarType dtype;
  bool wants_grad_hidden;
  bool wants_grad_weight;
  bool wants_grad_bias;
};

class ChunkLoop {
 public:
  explicit ChunkLoop(const Head& head)
      : head_(head),
        tokens_(head.hidden.size(0)),
        classes_(head.weight.size(0)),
        features_(head.weight.size(1)),
        losses_(floats({tokens_})),
        bias_(head.bias.defined() ? head.bias.to(head.dtype) : Tensor()) {
    if (!head.recipe.output) {
      weight_for_logits_ = head.weight.to(head.dtype);
    } else if (bias_.defined()) {
      bias_ = at::constant_pad_nd(bias_, {0, padded(classes_) - classes_});
    }
    if (head.wants_grad_hidden) {
      grad_hidden_ = floats({tokens_, features_});
    }
    if (head.wants_grad_hidden && !head.recipe.grad_input) {
      weight_for_grad_ =
          as_factor(head.recipe.output ? head.weight : weight_for_logits_, head.dtype);
    }
    if (head.wants_grad_weight && (!head.recipe.grad_weight || tokens_ == 0)) {
      grad_weight_ = floats({classes_, features_});
    }
    if (head.wants_grad_bias) {
      grad_bias_ = floats({classes_}).zero_();
    }
    if (head.casts.grad_output.any()) {
      label_gradients_ = floats({tokens_});
      sums_ = floats({tokens_});
      amaxes_ = floats({tokens_});
    }
  }

  ChunkedLoss run(int64_t length) {
    for (int64_t first = 0; first < tokens_; first += length) {
      step({.first = first, .count = std::min(length, tokens_ - first)});
    }
    if (tokens_ == 0 && grad_weight_.defined()) {
      grad_weight_.zero_();
    }
    if (label_gradients_.defined()) {
      add_high_precision_terms();
    }
    return {losses_, if_defined(grad_hidden_), if_defined(grad_weight_), if_defined(grad_bias_)};
  }

 private:
  Tensor floats(at::IntArrayRef size) const {
    return allocate(c10::fromIntArrayRefSlow(size), at::kFloat, head_.hidden);
  }

  void step(Chunk chunk) {
    const Operand x = cast_hidden(chunk);
    Tensor logits = logits_of(chunk, x.rowwise);
    to_loss_and_gradient(chunk, logits);
    const Operand grad = cast_gradient(chunk, logits);
    if (grad_bias_.defined()) {
      const Tensor& terms = grad.column_sums.defined() ? grad.column_sums : logits;
      grad_bias_.add_(terms.sum(0, false, at::kFloat));
    }
    const Recipe& recipe = head_.recipe;
    const bool is_a_factor = (head_.wants_grad_hidden && !recipe.grad_input) ||
                             (head_.wants_grad_weight && !recipe.grad_weight);
    logits = is_a_factor ? as_factor(logits, head_.dtype) : Tensor();

    if (head_.wants_grad_hidden && recipe.grad_input) {
      chunk.of(grad_hidden_)
          .copy_(multiply(grad.rowwise, head_.weight_colwise, {chunk.count, features_}, {},
                          at::kFloat, recipe.grad_input->fast_accum));
    } else if (head_.wants_grad_hidden) {
      add_product(chunk.of(grad_hidden_), logits, weight_for_grad_, false);
    }
    if (head_.wants_grad_weight && recipe.grad_weight) {
      add_to_grad_weight(grad.colwise, x.colwise, recipe.grad_weight->fast_accum);
    } else if (head_.wants_grad_weight) {
      add_product(grad_weight_, logits.t(), as_factor(chunk.of(head_.hidden), head_.dtype),
                  chunk.first > 0);
    }
  }

  Operand cast_hidden(Chunk chunk) const {
    const auto cast = [&](const Tensor& x, const CastSpec& spec) {
      return with_casts(chunk.of(x), {}, spec, {.role = Role::kInput});
    };
    const CastSpec& spec = head_.casts.input;
    if (!head_.centred_hidden.defined()) {
      return cast(head_.hidden, spec);
    }
    return {.rowwise = cast(head_.centred_hidden, {.rowwise = spec.rowwise}).rowwise,
            .colwise = cast(head_.hidden, {.colwise = spec.colwise}).colwise};
  }

  // The rows are padded, so that they are aligned whatever the number of classes.
  Tensor logits_of(Chunk chunk, const Fp8& hidden) const {
    const c10::SymDimVector size{chunk.count, padded(classes_)};
    if (const std::optional<Gemm>& gemm = head_.recipe.output) {
      return multiply(hidden, head_.weight_rowwise, size, bias_, head_.dtype, gemm->fast_accum)
          .narrow(1, 0, classes_);
    }
    Tensor logits = allocate(size, head_.dtype, head_.hidden).narrow(1, 0, classes_);
    const Tensor x = chunk.of(head_.hidden).to(head_.dtype);
    return bias_.defined() ? at::addmm_out(logits, bias_, x, weight_for_logits_.t())
                           : at::mm_out(logits, x, weight_for_logits_.t());
  }

  void to_loss_and_gradient(Chunk chunk, const Tensor& logits) const {
    const bool wants_any =
        head_.wants_grad_hidden || head_.wants_grad_weight || head_.wants_grad_bias;
    on_device(logits.device(), [&](const Kernels& kernels) {
      kernels.cross_entropy({.logits = writable<void>(logits),
                             .dtype = checked_dtype(head_.dtype, "dtype"),
                             .rows = chunk.count,
                             .classes = classes_,
                             .row_stride = padded(classes_),
                             .labels = readable<int64_t>(chunk.of(head_.labels)),
                             .ignore_index = head_.ignore_index,
                             .softcap = head_.softcap,
                             .offsets = readable<float>(chunk.of(head_.offsets)),
                             .losses = writable<float>(chunk.of(losses_)),
                             .gain = wants_any ? gradient_gain(head_.dtype) : 0,
                             .label_gradients = writable<float>(chunk.of(label_gradients_)),
                             .sums = writable<float>(chunk.of(sums_)),
                             .amaxes = writable<float>(chunk.of(amaxes_))});
    });
  }

  // The kernel has measured each row, so only a scale for each whole column takes another pass.
  Operand cast_gradient(Chunk chunk, const Tensor& gradient) const {
    const CastSpec& spec = head_.casts.grad_output;
    Operand known;
    if (spec.rowwise && spec.rowwise->tile.spans_axis()) {
      known.rowwise_amax = chunk.of(amaxes_);
    }
    if (spec.colwise && spec.colwise->tile.is_tensor()) {
      known.colwise_amax = known.rowwise_amax.defined() ? known.rowwise_amax : chunk.of(amaxes_);
    }
    return with_casts(gradient, known, spec,
                      {.role = Role::kGradOutput, .column_sums = head_.wants_grad_bias});
  }

  // The first product becomes the sum, and later GEMMs add to it, which takes padded rows.
  void add_to_grad_weight(const Fp8& gradient, const Fp8& hidden, bool fast_accum) {
    if (padded_grad_weight_.defined()) {
      ops::add_product(padded_grad_weight_, gradient, hidden, fast_accum);
      return;
    }
    padded_grad_weight_ =
        multiply(gradient, hidden, {padded(classes_), features_}, {}, at::kFloat, fast_accum);
    grad_weight_ = padded_grad_weight_.narrow(0, 0, classes_);
  }

  // What the GEMMs left out: each label's entry, and the weight's mean row.
  void add_high_precision_terms() {
    const Tensor rows = head_.labels.clamp(0, classes_ - 1);  // An ignored token's term is zero.
    const Tensor of_labels = label_gradients_.unsqueeze(1);
    if (grad_hidden_.defined()) {
      grad_hidden_.addcmul_(head_.weight.index_select(0, rows), of_labels);
    }
    if (head_.weight_colwise.data.defined() && head_.mean_row.defined()) {
      grad_hidden_.addcmul_(sums_.unsqueeze(1), head_.mean_row);
    }
    if (grad_weight_.defined()) {
      grad_weight_.index_add_(0, rows, head_.hidden.mul(of_labels));
    }
    if (grad_bias_.defined()) {
      grad_bias_.index_add_(0, rows, label_gradients_);
    }
  }

  const Head& head_;
  int64_t tokens_;
  int64_t classes_;
  int64_t features_;
  Tensor losses_;
  Tensor bias_;
  Tensor weight_for_logits_;  // These two serve high-precision GEMMs.
  Tensor weight_for_grad_;
  Tensor grad_hidden_;
  Tensor grad_weight_;
  Tensor padded_grad_weight_;  // The same memory, where an FP8 GEMM writes it.
  Tensor grad_bias_;
  Tensor label_gradients_;  // These three exist if the logits' gradient is cast to FP8.
  Tensor sums_;
  Tensor amaxes_;
};

// What the kernel takes on trust. ATen and scaled_mm check the rest.
void check_per_token(const Tensor& values, const char* name, at::ScalarType dtype,
                     const Tensor& hidden) {
  check_same_device(values, name, hidden, "hidden");
  TORCH_CHECK_VALUE(values.dim() == 1 && values.scalar_type() == dtype, name,
                    " must be a vector of ", c10::getDtypeNames(dtype).first, ".");
  check_count(values, name, hidden.sym_size(0));
}

}  // namespace

ChunkedLoss loss_in_chunks(const Tensor& hidden, const Tensor& weight, const OptionalTensor& bias,
                           const Tensor& labels, const c10::List<OptionalTensor>& weight_casts,
                           const OptionalTensor& mean_row, const OptionalTensor& centred_hidden,
                           const OptionalTensor& offsets, int64_t ignore_index, double softcap,
                           std::string_view recipe_text, at::ScalarType dtype,
                           std::array<bool, 3> wanted, int64_t chunk) {
  check_per_token(labels, "labels", at::kLong, hidden);
  if (is_given(offsets)) {
    check_per_token(*offsets, "offsets", at::kFloat, hidden);
  }
  if (hidden.is_meta()) {
    const auto floats = [&](bool is_wanted, c10::SymIntArrayRef size) {
      return is_wanted ? OptionalTensor(allocate(size, at::kFloat, hidden)) : std::nullopt;
    };
    return {allocate(labels.sym_sizes(), at::kFloat, hidden), floats(wanted[0], hidden.sym_sizes()),
            floats(wanted[1], weight.sym_sizes()), floats(wanted[2], weight.sym_size(0))};
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Recipe recipe = parse_recipe(recipe_text);
  const LayerCasts casts = casts_for(recipe, wanted[0], wanted[1]);
  const auto cast_at = [&](size_t index, const std::optional<Scaling>& scaling) {
    return scaling ? Fp8{.data = or_undefined(weight_casts.get(index)),
                         .scale = or_undefined(weight_casts.get(index + 1)),
                         .scaling = *scaling}
                   : Fp8{};
  };
  const Head head{.hidden = hidden,
                  .weight = weight,
                  .bias = or_undefined(bias),
                  .labels = labels.contiguous(),
                  .weight_rowwise = cast_at(0, casts.weight.rowwise),
                  .weight_colwise = cast_at(2, casts.weight.colwise),
                  .mean_row = or_undefined(mean_row),
                  .centred_hidden = or_undefined(centred_hidden),
                  .offsets = packed(or_undefined(offsets)),
                  .ignore_index = ignore_index,
                  .softcap = static_cast<float>(softcap),
                  .recipe = recipe,
                  .casts = casts,
                  .dtype = dtype,
                  .wants_grad_hidden = wanted[0],
                  .wants_grad_weight = wanted[1],
                  .wants_grad_bias = wanted[2]};
  const int64_t classes = weight.size(0);
  TORCH_CHECK_VALUE(classes > 0, "the weight has no rows. It needs one for each class.");
  check_gemm_sides({classes});
  check_labels(head.labels, classes, ignore_index);
  return ChunkLoop(head).run(chunk > 0 ? chunk
                                       : chunk_length(hidden.size(0), classes, hidden.is_cuda()));
}

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  constexpr const char* kName = "_loss_in_chunks";
  library.def(
      "_loss_in_chunks(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, "
      "Tensor?[] weight_casts, Tensor? mean_row, Tensor? centred_hidden, Tensor? offsets, "
      "int ignore_index, float softcap, str recipe, ScalarType dtype, bool[3] wanted, int chunk) "
      "-> (Tensor, Tensor?, Tensor?, Tensor?)",
      {at::Tag::pt2_compliant_tag});
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::Meta}) {
    library.impl(kName, torch::dispatch(key, TORCH_FN(loss_in_chunks)));
  }
  library.impl(kName,
               torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
}

}  // namespace torchfp8::ops
