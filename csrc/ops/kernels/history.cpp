// The two operators that move delayed scaling's state; core/history.h has the rules.
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/graph_task.h>

#include <cmath>

#include "ops/kernels/operators.h"
#include "ops/support/device.h"

namespace torchfp8::ops {
namespace {

void check_state(const Tensor& state, const char* name, const SymInt& count, const Tensor& other) {
  check_floats(state, name, other);
  check_count(state, name, count);
  TORCH_CHECK_VALUE(state.is_contiguous(), name, " has strides ", state.sym_strides(),
                    ". Make it contiguous.");
}

}  // namespace

Tensor advance_history(Tensor& history, Tensor& seen, const Tensor& pending, bool most_recent,
                       double margin) {
  TORCH_CHECK_VALUE(history.dim() == 2 && history.sym_size(0) > 0, "history has shape ",
                    history.sym_sizes(), ". It needs [length, 3].");
  check_state(history, "history", history.sym_size(0) * kOperands, history);
  check_state(seen, "seen", 1, history);
  check_state(pending, "pending", kStepSize, history);
  Tensor step = at::empty({kStepSize}, history.options());
  on_device(history.device(), [&](const Kernels& kernels) {
    // A forward that runs inside a backward is a checkpoint's recomputation. Asking here, and not
    // while tracing, serves compiled graphs too.
    const bool recomputing = torch::autograd::get_current_graph_task_id() != -1;
    kernels.advance_history({.history = writable<float>(history),
                             .length = history.size(0),
                             .seen = writable<float>(seen),
                             .pending = readable<float>(pending),
                             .step = writable<float>(step),
                             .may_advance = !recomputing,
                             .most_recent = most_recent,
                             .headroom = static_cast<float>(std::exp2(margin))});
  });
  return step;
}

void record_amax(Tensor& pending, const Tensor& step, const OptionalTensor& input,
                 const OptionalTensor& weight, const OptionalTensor& grad_output) {
  check_state(pending, "pending", kStepSize, pending);
  check_state(step, "step", kStepSize, pending);
  for (const OptionalTensor* measured : {&input, &weight, &grad_output}) {
    if (is_given(*measured)) {
      check_state(**measured, "a measured amax", (*measured)->sym_numel(), pending);
    }
  }
  on_device(pending.device(), [&](const Kernels& kernels) {
    const auto candidates = [](const OptionalTensor& measured) {
      return RecordJob::Measured{.candidates = readable<float>(or_undefined(measured)),
                                 .count = is_given(measured) ? measured->numel() : 0};
    };
    kernels.record_amax(
        {.pending = writable<float>(pending),
         .step = readable<float>(step),
         .operands = {candidates(input), candidates(weight), candidates(grad_output)}});
  });
}

}  // namespace torchfp8::ops
