#include "support/backend.h"

#include <cstdlib>

#include "cpu/kernels.h"

namespace torchfp8::test {

Memory host_memory() {
  return {
      .allocate = [](size_t bytes) { return std::shared_ptr<void>(std::malloc(bytes), std::free); },
      .copy = [](void* target, const void* source,
                 size_t bytes) { std::memcpy(target, source, bytes); }};
}

std::vector<Backend> cpu_backends() {
  static const cpu::CpuKernels portable(1, cpu::portable_lanes());
  static const cpu::CpuKernels threaded(3, cpu::best_lanes());
  return {{.name = "portable", .kernels = &portable, .memory = host_memory()},
          {.name = std::string("threaded ") + cpu::best_lanes().name,
           .kernels = &threaded,
           .memory = host_memory()}};
}

}  // namespace torchfp8::test
