// The backends of the GPU binary: device 0, on its default stream.
#include <cuda_runtime_api.h>

#include <stdexcept>

#include "cuda/cublaslt.h"
#include "cuda/kernels.h"
#include "support/backend.h"

namespace torchfp8::test {
namespace {

void require_success(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA failed: ") + cudaGetErrorString(status));
  }
}

std::shared_ptr<void> allocate(size_t bytes) {
  void* address = nullptr;
  require_success(cudaMalloc(&address, bytes));
  return {address, cudaFree};
}

void copy(void* target, const void* source, size_t bytes) {
  require_success(cudaMemcpy(target, source, bytes, cudaMemcpyDefault));
}

bool run_cublaslt(const cuda::GemmPlan& plan) {
  std::shared_ptr<void> workspace;
  const bool ran = cuda::run_gemm(plan, 0, nullptr, [&workspace](size_t bytes) {
    workspace = allocate(bytes);
    return workspace.get();
  });
  require_success(cudaDeviceSynchronize());
  return ran;
}

}  // namespace

const std::vector<Backend>& backends() {
  static const cuda::CudaKernels kernels(nullptr);
  static const std::vector<Backend> all{
      cpu_backends().front(),
      {.name = "CUDA", .kernels = &kernels, .memory = {.allocate = allocate, .copy = copy}}};
  return all;
}

const std::vector<GemmLibrary>& gemm_libraries() {
  // Ada's and Hopper's tensor cores keep about 14 bits of each partial sum.
  static const std::vector<GemmLibrary> all{{.hardware = cuda::hardware_of(0),
                                             .backend = backends().back(),
                                             .run = run_cublaslt,
                                             .tolerance = 2e-3}};
  return all;
}

}  // namespace torchfp8::test
