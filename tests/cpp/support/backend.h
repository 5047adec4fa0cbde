// What a test runs on. Each binary links its own backends, so one test serves the host and a GPU.
#pragma once

#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/kernels.h"
#include "cuda/gemm_plan.h"

namespace torchfp8::test {

// Allocations are exact, so that a sanitizer sees any overrun, and aligned to 16 bytes.
struct Memory {
  std::shared_ptr<void> (*allocate)(size_t bytes);
  // In either direction. It waits for earlier kernels.
  void (*copy)(void* target, const void* source, size_t bytes);
};

struct Backend {
  std::string name;
  const Kernels* kernels;
  Memory memory;
};

// cuBLASLt, or a model of it. `run` returns false if it has no algorithm for the plan.
struct GemmLibrary {
  cuda::Hardware hardware;
  Backend backend;
  std::function<bool(const cuda::GemmPlan&)> run;
  double tolerance;  // Of its accumulation, as a share of the sum of the products' magnitudes.
};

// The portable kernels come first, and the CUDA ones last.
const std::vector<Backend>& backends();
const std::vector<GemmLibrary>& gemm_libraries();

Memory host_memory();
// Portable on one thread, then the best instruction set on several.
std::vector<Backend> cpu_backends();

// An array in a backend's memory. An empty one has a null pointer.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Backend& backend, const std::vector<T>& values)
      : memory_(backend.memory), size_(values.size()) {
    if (size_ > 0) {
      storage_ = memory_.allocate(size_ * sizeof(T));
      memory_.copy(data(), values.data(), size_ * sizeof(T));
    }
  }
  // Filled with junk, so that an element that is never written shows.
  Buffer(const Backend& backend, int64_t size) : Buffer(backend, std::vector<T>(size, junk())) {}

  T* data() const { return static_cast<T*>(storage_.get()); }
  int64_t size() const { return static_cast<int64_t>(size_); }

  std::vector<T> read() const {
    std::vector<T> values(size_);
    if (size_ > 0) {
      memory_.copy(values.data(), data(), size_ * sizeof(T));
    }
    return values;
  }

 private:
  static T junk() {
    T value;
    std::memset(&value, 0x6b, sizeof value);
    return value;
  }

  Memory memory_{};
  size_t size_ = 0;
  std::shared_ptr<void> storage_;
};

}  // namespace torchfp8::test
