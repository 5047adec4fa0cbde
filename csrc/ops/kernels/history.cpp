// The operators that move delayed scaling's state; core/history.h has the rules.
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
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

void check_layer_count(size_t count, size_t other) {
  TORCH_CHECK_VALUE(1 <= count && count <= kMostHistories && other == count, "the lists are for ",
                    count, " and ", other, " layers. Pass the same number, from 1 to ",
                    kMostHistories, ".");
}

// With `sharing`, the result has a row for each layer and one more. Without, it is one layer's.
Tensor advanced(at::TensorList histories, at::TensorList seen, at::TensorList pendings,
                bool most_recent, double margin, std::optional<int64_t> sharing) {
  check_layer_count(histories.size(), seen.size());
  check_layer_count(histories.size(), pendings.size());
  const int count = static_cast<int>(histories.size());
  const Tensor& first = histories[0];
  for (int i = 0; i < count; ++i) {
    const Tensor& history = histories[i];
    TORCH_CHECK_VALUE(history.dim() == 2 && history.sym_size(0) > 0, "history has shape ",
                      history.sym_sizes(), ". It needs [length, 3].");
    check_state(history, "history", history.sym_size(0) * kOperands, first);
    check_state(seen[i], "seen", 1, first);
    check_state(pendings[i], "pending", kStepSize, first);
  }
  Tensor steps = sharing ? at::empty({count + 1, kStepSize}, first.options())
                         : at::empty({kStepSize}, first.options());
  on_device(first.device(), [&](const Kernels& kernels) {
    // A forward that runs inside a backward is a checkpoint's recomputation. Asking here, and not
    // while tracing, serves compiled graphs too.
    const bool recomputing = torch::autograd::get_current_graph_task_id() != -1;
    AdvanceJob job{.count = count,
                   .sharing = static_cast<int>(std::clamp<int64_t>(sharing.value_or(0), 0, count)),
                   .may_advance = !recomputing,
                   .most_recent = most_recent,
                   .headroom = static_cast<float>(std::exp2(margin))};
    float* step = writable<float>(steps);
    for (int i = 0; i < count; ++i, step += kStepSize) {
      job.layers[i] = {.history = writable<float>(histories[i]),
                       .length = histories[i].size(0),
                       .seen = writable<float>(seen[i]),
                       .pending = readable<float>(pendings[i]),
                       .step = step};
    }
    job.merged = sharing ? step : nullptr;
    kernels.advance_history(job);
  });
  return steps;
}

}  // namespace

Tensor advance_history(Tensor& history, Tensor& seen, const Tensor& pending, bool most_recent,
                       double margin) {
  return advanced(history, seen, pending, most_recent, margin, std::nullopt);
}

Tensor advance_histories(at::TensorList histories, at::TensorList seen, at::TensorList pendings,
                         bool most_recent, double margin, int64_t sharing) {
  return advanced(histories, seen, pendings, most_recent, margin, sharing);
}

void record_amaxes(at::TensorList pendings, at::TensorList steps,
                   const c10::List<OptionalTensor>& measured) {
  check_layer_count(pendings.size(), steps.size());
  TORCH_CHECK_VALUE(measured.size() == pendings.size() * kOperands, "measured has ",
                    measured.size(), " entries. It needs three for each layer.");
  for (size_t i = 0; i < pendings.size(); ++i) {
    check_state(pendings[i], "pending", kStepSize, pendings[0]);
    check_state(steps[i], "step", kStepSize, pendings[0]);
  }
  for (const OptionalTensor& amax : measured.vec()) {
    if (is_given(amax)) {
      check_state(*amax, "a measured amax", amax->sym_numel(), pendings[0]);
    }
  }
  on_device(pendings[0].device(), [&](const Kernels& kernels) {
    RecordJob job{.count = static_cast<int>(pendings.size())};
    for (size_t i = 0; i < pendings.size(); ++i) {
      job.layers[i] = {.pending = writable<float>(pendings[i]), .step = readable<float>(steps[i])};
      for (size_t operand = 0; operand < kOperands; ++operand) {
        const Tensor amax = or_undefined(measured.get((i * kOperands) + operand));
        job.layers[i].operands[operand] = {readable<float>(amax),
                                           amax.defined() ? amax.numel() : 0};
      }
    }
    kernels.record_amax(job);
  });
}

}  // namespace torchfp8::ops
