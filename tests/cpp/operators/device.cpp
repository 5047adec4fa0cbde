// Takes the place of csrc/ops/support/device.cpp: CPU tensors go to the CUDA kernels, on the
// harness.
#include "ops/support/device.h"

#include <ATen/Context.h>

#include <catch2/reporters/catch_reporter_event_listener.hpp>
#include <catch2/reporters/catch_reporter_registrars.hpp>

#include "support/backend.h"

namespace {

// The CPU's bf16 GEMM bypasses the kernels, which would make their counts depend on the processor.
struct MultiplyInFp32 : Catch::EventListenerBase {
  using EventListenerBase::EventListenerBase;
  void testRunStarting(const Catch::TestRunInfo& /*info*/) override {
    at::globalContext().setUserEnabledMkldnn(false);
  }
};

}  // namespace

CATCH_REGISTER_LISTENER(MultiplyInFp32)

namespace torchfp8::ops {

void on_device(c10::Device device, c10::function_ref<void(const Kernels&)> work) {
  if (device.is_cpu()) {
    work(*test::backends().back().kernels);
  }
}

cuda::Hardware hardware_of(c10::Device /*device*/) { return test::gemm_libraries()[0].hardware; }

cuda::ModeVerdicts& verdicts_of(c10::Device /*device*/) {
  static cuda::ModeVerdicts verdicts;
  return verdicts;
}

bool is_capturing(c10::Device /*device*/) { return false; }

bool run_cublaslt(c10::Device /*device*/, const cuda::GemmPlan& plan) {
  return test::gemm_libraries()[0].run(plan);
}

}  // namespace torchfp8::ops
