// Places autograd nodes in time, which lets a recomputation find the settings of its forward.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

namespace torchfp8::ops {

// The thread that made a node, and the node's sequence number on that thread.
using NodePosition = std::pair<uint64_t, uint64_t>;

NodePosition next_node_position();
// Of the node whose backward is running on this thread, if any.
std::optional<NodePosition> running_node_position();

}  // namespace torchfp8::ops
