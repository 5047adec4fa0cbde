// Runs a GemmPlan through cuBLASLt, with descriptors and the algorithm cached per shape.
#pragma once

#include <cublasLt.h>

#include <functional>
#include <memory>
#include <type_traits>

#include "cuda/gemm_plan.h"

namespace torchfp8::cuda {

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

// A shape in the library's own structures. Building these needs no GPU.
struct Descriptors {
  explicit Descriptors(const GemmShape& shape);
  // Sets the scale and bias pointers, which live in the descriptor and change with every call.
  void point_at(const GemmPlan& plan) const;

  Owned<cublasLtMatmulDesc_t> operation;
  Owned<cublasLtMatrixLayout_t> a;
  Owned<cublasLtMatrixLayout_t> b;
  Owned<cublasLtMatrixLayout_t> d;
};

// What the heuristic may choose from. This too needs no GPU.
Owned<cublasLtMatmulPreference_t> make_preference(const GemmShape& shape, int capability);

Hardware hardware_of(int device);

// Returns 256-byte aligned memory that stays valid for the work enqueued next on the stream. Each
// algorithm that is tried asks anew.
using WorkspaceSource = std::function<void*(size_t bytes)>;

// `device` is current. Returns false, having done nothing, if the library refuses the problem or
// each of its safe algorithms.
bool run_gemm(const GemmPlan& plan, int device, cudaStream_t stream,
              const WorkspaceSource& workspace);

}  // namespace torchfp8::cuda
