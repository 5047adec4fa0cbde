#include "ops/support/queries.h"

#include "cpu/lanes.h"
#include "cuda/grouped_route.h"
#include "ops/kernels/cpu_gemm.h"
#include "ops/support/device.h"

#ifdef TORCHFP8_WITH_CUDA
#include <cublasLt.h>
#endif

namespace torchfp8::ops {

BuildInfo build_info() {
  BuildInfo info{.cpu_kernels = cpu::best_lanes().name};
#ifdef TORCHFP8_WITH_CUDA
  info.cuda_architectures = TORCHFP8_CUDA_ARCHITECTURES;
  info.cublaslt_version = static_cast<int64_t>(cublasLtGetVersion());
#endif
  return info;
}

std::string_view cpu_gemm_dtype() { return cpu_multiplies_in_bf16() ? "bf16" : "fp32"; }

std::string_view route(const std::string& device_name, std::string_view a, std::string_view b) {
  const c10::Device device(device_name);
  const Scaling of_a = parse_scaling(a);
  const Scaling of_b = parse_scaling(b);
  if (device.is_cuda()) {
    return cuda::route_name(
        cuda::trusted_route(hardware_of(device), verdicts_of(device), of_a, of_b));
  }
  return device.is_cpu() ? "CPU" : "none";
}

std::string grouped_route(const std::string& device_name, std::string_view a, std::string_view b,
                          int64_t groups, int64_t depth) {
  const c10::Device device(device_name);
  if (device.is_cuda() &&
      cuda::trusts_grouped_gemm(hardware_of(device), verdicts_of(device),
                                {parse_scaling(a), parse_scaling(b), groups, padded(depth)})) {
    return "grouped GEMM";
  }
  const std::string dense(route(device_name, a, b));
  return device.is_meta() ? dense : dense + " for each expert";
}

}  // namespace torchfp8::ops
