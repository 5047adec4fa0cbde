#include "ops/support/device.h"

#include <ATen/Parallel.h>

#include "cpu/kernels.h"

#ifdef TORCHFP8_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include "cuda/cublaslt.h"
#include "cuda/kernels.h"
#endif

namespace torchfp8::ops {
namespace {

#ifdef TORCHFP8_WITH_CUDA

void on_cuda(c10::Device device, c10::function_ref<void(const Kernels&)> work) {
  const c10::cuda::CUDAGuard guard(device);
  work(cuda::CudaKernels(c10::cuda::getCurrentCUDAStream().stream()));
}

c10::DeviceIndex index_of(c10::Device device) {
  return device.has_index() ? device.index() : c10::cuda::current_device();
}

#else

[[noreturn]] void refuse_cuda(c10::Device device) {
  TORCH_CHECK(false, "this build of torchfp8 is CPU-only, and a tensor is on ", device,
              ". Reinstall torchfp8 with nvcc on PATH and a CUDA build of torch.");
}

void on_cuda(c10::Device device, c10::function_ref<void(const Kernels&)> /*work*/) {
  refuse_cuda(device);
}

#endif

}  // namespace

void on_device(c10::Device device, c10::function_ref<void(const Kernels&)> work) {
  if (device.is_cpu()) {
    work(cpu::CpuKernels(at::in_parallel_region() ? 1 : at::get_num_threads()));
  } else if (device.is_cuda()) {
    on_cuda(device, work);
  }
}

#ifdef TORCHFP8_WITH_CUDA

cuda::Hardware hardware_of(c10::Device device) { return cuda::hardware_of(index_of(device)); }

cuda::ModeVerdicts& verdicts_of(c10::Device device) {
  static std::array<cuda::ModeVerdicts, std::numeric_limits<c10::DeviceIndex>::max() + 1> verdicts;
  return verdicts.at(index_of(device));
}

bool is_capturing(c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

bool run_cublaslt(c10::Device device, const cuda::GemmPlan& plan) {
  const c10::cuda::CUDAGuard guard(device);
  // The allocator keeps blocks apart by stream, so this is a workspace per stream. Taken anew for
  // each call, it also comes from the right pool while a graph is captured.
  c10::DataPtr workspace;
  return cuda::run_gemm(plan, device.index(), c10::cuda::getCurrentCUDAStream().stream(),
                        [&workspace](size_t bytes) {
                          workspace = c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
                          return workspace.get();
                        });
}

#else

cuda::Hardware hardware_of(c10::Device device) { refuse_cuda(device); }
cuda::ModeVerdicts& verdicts_of(c10::Device device) { refuse_cuda(device); }
bool is_capturing(c10::Device device) { refuse_cuda(device); }
bool run_cublaslt(c10::Device device, const cuda::GemmPlan& /*plan*/) { refuse_cuda(device); }

#endif

}  // namespace torchfp8::ops
