// Finds the kernels of a tensor's device.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include "core/kernels.h"
#include "cuda/mode_verdicts.h"

namespace torchfp8::ops {

// Runs `work` with `device` current, on its current stream. On the meta device it does nothing,
// which lets one function be an operator's CPU, CUDA and Meta kernel.
void on_device(c10::Device device, c10::function_ref<void(const Kernels&)> work);

// `device` is a CUDA device.
cuda::Hardware hardware_of(c10::Device device);
bool run_cublaslt(c10::Device device, const cuda::GemmPlan& plan);
cuda::ModeVerdicts& verdicts_of(c10::Device device);
// Whether a CUDA graph is being captured on its current stream.
bool is_capturing(c10::Device device);

}  // namespace torchfp8::ops
