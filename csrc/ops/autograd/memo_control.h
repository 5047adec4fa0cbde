// Python's switches for what memo.h remembers.
#pragma once

#include <cstdint>
#include <vector>

namespace torchfp8::ops {

// A scope is one call of a module's forward, on this thread. Closing one closes those inside it.
// One that does not remember also empties the outer ones: its forward may write through `.data`.
void open_scope(uintptr_t owner, bool remembers);
void close_scope(uintptr_t owner);

// Weights are named by the address of their StorageImpl. Calls to keep and release pair up.
void keep_weight_casts(const std::vector<uintptr_t>& storages);
void release_weight_casts(const std::vector<uintptr_t>& storages);
void drop_weight_casts();

}  // namespace torchfp8::ops
