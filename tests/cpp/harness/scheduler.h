// Runs a CUDA grid on one host thread: one block at a time, with a fiber for each of its threads.
//
// The order is hostile on purpose. Blocks, warps and lanes are shuffled, and a warp runs as far as
// it can before the next one starts, so a missing barrier gives wrong results. What a GPU would
// refuse, or leave undefined, ends the process with a message.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <source_location>

namespace torchfp8::harness {

// Bytes are those that pass through load_global and store_global. Reset it by assigning {}.
struct Traffic {
  int64_t launches = 0;
  int64_t clears = 0;
  int64_t loaded = 0;
  int64_t stored = 0;
};
inline Traffic traffic;

struct Index {
  unsigned x = 0;
};
inline Index threadIdx;
inline Index blockIdx;
inline Index blockDim;
inline Index gridDim;

// The most shared memory for a block. The answers are an RTX 4090's and an H100's by turns, so a
// test that repeats a launch meets both. The last one holds for the launches that follow.
size_t shared_limit();

void run_grid(int64_t blocks, int threads, size_t dynamic_bytes,
              const std::function<void()>& kernel);

// The rest is for the running kernel. Each block's shared memory is a new allocation of 0x7f
// bytes: as floats and as integers, they are large enough to spoil any maximum or sum.
void* shared_memory(size_t bytes);
void* dynamic_shared_memory();
void wait_for_block(const std::source_location& where);
uint32_t exchange_in_warp(unsigned lanes, uint32_t value, int distance,
                          const std::source_location& where);
uint32_t max_in_warp(uint32_t value, const std::source_location& where);

}  // namespace torchfp8::harness
