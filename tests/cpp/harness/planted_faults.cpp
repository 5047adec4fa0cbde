// A small kernel that is correct until the command line names a fault to plant in it. CTest
// expects each fault's report, which shows that the harness catches what it claims to.
#include <algorithm>
#include <iostream>
#include <numeric>
#include <string_view>
#include <vector>

#include "cuda/platform.cuh"

namespace torchfp8::cuda {
namespace {

constexpr unsigned kThreads = 128;

struct Staging {
  uint32_t values[kThreads];
};

// Swaps neighbours, and reverses the result. Every output is its index's mirror, xor 1.
__global__ void faulty_kernel(std::string_view fault, const uint32_t* input, uint32_t* output) {
  TORCHFP8_SHARED(Staging, shared);
  const unsigned i = threadIdx.x;
  uint32_t value = load_global(input + i);
  if (fault == "misaligned_load" && i == 1) {
    value = load_global(reinterpret_cast<const uint4*>(input + i)).x;
  }
  if (fault != "divergent_shuffle" || i != 5) {
    value = __shfl_xor_sync(0xffffffffU, value, 1);
  }
  uint32_t* slots = shared.values;
  if (fault != "unwritten_shared" || value != 0) {  // Zeroed memory would hide this one.
    slots[fault == "shared_overflow" ? i + 1 : i] = value;
  }
  if (fault == "divergent_barrier" && i >= kThreads / 2) {
    return;
  }
  __syncthreads();
  value = slots[kThreads - 1 - i];
  if (fault != "missing_barrier") {  // Running threads in lockstep would hide this one.
    __syncthreads();
  }
  value = __shfl_xor_sync(0xffffffffU, value, 0);
  slots[i] = 0;
  store_global(output + (fault == "global_overflow" ? i + 1 : i), value);
}

bool gives_right_results(std::string_view fault) {
  std::vector<uint32_t> input(kThreads);
  std::iota(input.begin(), input.end(), 0U);
  std::vector<uint32_t> output(kThreads);
  launch(faulty_kernel, fault == "empty_grid" ? 0 : 1, kThreads, nullptr, fault, input.data(),
         output.data());
  return std::ranges::all_of(input,
                             [&](uint32_t i) { return output[i] == ((kThreads - 1 - i) ^ 1U); });
}

}  // namespace
}  // namespace torchfp8::cuda

int main(int count, char** arguments) {
  const bool right = torchfp8::cuda::gives_right_results(count > 1 ? arguments[1] : "none");
  std::cout << (right ? "right results\n" : "wrong results\n");
  return right ? 0 : 1;
}
