// Facts about the build and its devices. No torch header is needed to ask for them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace torchfp8::ops {

struct BuildInfo {
  std::string cuda_architectures;  // Empty in a CPU-only build.
  int64_t cublaslt_version;        // 0 in a CPU-only build.
  std::string cpu_kernels;
};

BuildInfo build_info();

// "bf16" or "fp32": what the CPU decodes a GEMM's operands to.
std::string_view cpu_gemm_dtype();

// How `device` ("cpu", "cuda:0") multiplies operands with these scalings. A mode that has not yet
// been used counts as right.
std::string_view route(const std::string& device, std::string_view a, std::string_view b);
// The same for `groups` experts. `depth` is the weights' side along K, or 0 for their gradient.
std::string grouped_route(const std::string& device, std::string_view a, std::string_view b,
                          int64_t groups, int64_t depth);

}  // namespace torchfp8::ops
