// The backends of the host binary.
#include "support/backend.h"
#include "support/cublaslt_model.h"

#ifdef TORCHFP8_HOST_HARNESS
#include "cuda/kernels.h"
#endif

namespace torchfp8::test {

const std::vector<Backend>& backends() {
  static const std::vector<Backend> all = [] {
    std::vector<Backend> list = cpu_backends();
#ifdef TORCHFP8_HOST_HARNESS
    static const cuda::CudaKernels kernels(nullptr);
    list.push_back({.name = "CUDA on the harness", .kernels = &kernels, .memory = host_memory()});
#endif
    return list;
  }();
  return all;
}

const std::vector<GemmLibrary>& gemm_libraries() {
  static const std::vector<GemmLibrary> all = [] {
    std::vector<GemmLibrary> list;
    for (const int capability : {89, 90, 100, 120}) {
      const cuda::Hardware hardware{.capability = capability, .library = 130100};
      list.push_back({.hardware = hardware,
                      .backend = backends().front(),
                      .run = [hardware](const auto& plan) { return run_on_model(hardware, plan); },
                      .tolerance = 1e-6});
    }
    return list;
  }();
  return all;
}

}  // namespace torchfp8::test
