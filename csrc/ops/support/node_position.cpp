#include "ops/support/node_position.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

namespace torchfp8::ops {

NodePosition next_node_position() {
  return {at::RecordFunction::currentThreadId(), at::sequence_number::peek()};
}

std::optional<NodePosition> running_node_position() {
  const auto node = torch::autograd::get_current_node();
  return node ? std::optional(NodePosition{node->thread_id(), node->sequence_nr()}) : std::nullopt;
}

}  // namespace torchfp8::ops
