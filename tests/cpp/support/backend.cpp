#include "support/backend.h"

#include <cstdlib>
#include <list>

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
  std::vector<Backend> list{{.name = "portable", .kernels = &portable, .memory = host_memory()}};
  static std::list<cpu::CpuKernels> threaded;
  for (const cpu::Lanes* lanes : {cpu::avx2_lanes(), cpu::avx512_lanes()}) {
    if (lanes != nullptr) {
      list.push_back({.name = std::string("threaded ") + lanes->name,
                      .kernels = &threaded.emplace_back(3, *lanes),
                      .memory = host_memory()});
    }
  }
  return list;
}

}  // namespace torchfp8::test
