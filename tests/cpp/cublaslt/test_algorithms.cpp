// How run_gemm goes through the heuristic's algorithms. The few calls that need a GPU are defined
// here, in place of the libraries' own; all others are the real ones.
#include <catch2/catch_test_macros.hpp>
#include <map>
#include <stdexcept>
#include <vector>

#include "cuda/cublaslt.h"

namespace {

using Numbers = std::vector<uint64_t>;

// An algorithm is a number, which is also its split count and its workspace's size.
struct Script {
  Numbers offered;          // Where split sums may be reduced in fp32.
  Numbers offered_unsplit;  // Where they may not be reduced.
  cublasStatus_t of_heuristic = CUBLAS_STATUS_SUCCESS;
  std::map<uint64_t, cublasStatus_t> failures;

  int searches = 0;
  Numbers tried;
} script;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-named-parameter): the libraries' names.
cudaError_t cudaSetDevice(int) { return cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int) {
  *value = attr == cudaDevAttrComputeCapabilityMajor ? 9 : 0;
  return cudaSuccess;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* lightHandle) {
  *lightHandle = reinterpret_cast<cublasLtHandle_t>(&script);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
    cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatmulPreference_t preference, int,
    cublasLtMatmulHeuristicResult_t heuristicResultsArray[], int* returnAlgoCount) {
  ++script.searches;
  uint32_t schemes = 0;
  size_t written = 0;
  cublasLtMatmulPreferenceGetAttribute(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                       &schemes, sizeof schemes, &written);
  *returnAlgoCount = 0;
  for (const uint64_t number : schemes == 0 ? script.offered_unsplit : script.offered) {
    heuristicResultsArray[(*returnAlgoCount)++] = {.algo = {{number}}, .workspaceSize = number};
  }
  return script.of_heuristic;
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* algo,
                                                    cublasLtMatmulAlgoConfigAttributes_t, void* buf,
                                                    size_t, size_t*) {
  *static_cast<int32_t*>(buf) = static_cast<int32_t>(algo->data[0]);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void*,
                              cublasLtMatrixLayout_t, const void*, cublasLtMatrixLayout_t,
                              const void*, const void*, cublasLtMatrixLayout_t, void*,
                              cublasLtMatrixLayout_t, const cublasLtMatmulAlgo_t* algo,
                              void* workspace, size_t workspaceSizeInBytes, cudaStream_t) {
  const uint64_t number = script.tried.emplace_back(algo->data[0]);
  CHECK(workspaceSizeInBytes == number);
  CHECK(static_cast<const std::vector<char>*>(workspace)->size() == number);
  return script.failures.contains(number) ? script.failures[number] : CUBLAS_STATUS_SUCCESS;
}
// NOLINTEND(readability-identifier-naming, readability-named-parameter)

namespace torchfp8::cuda {
namespace {

// A shape that no earlier test has cached. K is 64.
GemmPlan start(const Script& given) {
  static int64_t m = 0;
  script = given;
  return {.shape = {.m = m += 16, .n = 16, .k = 64}};
}

bool run(const GemmPlan& plan) {
  std::vector<char> workspace;
  return run_gemm(plan, 0, nullptr, [&workspace](size_t bytes) {
    workspace.resize(bytes);
    return &workspace;
  });
}

}  // namespace

TEST_CASE("the best algorithm whose split divides K runs, after one search") {
  const GemmPlan plan = start({.offered = {3, 4, 2}});
  CHECK(run(plan));
  CHECK(run(plan));
  CHECK(script.tried == Numbers{4, 4});
  CHECK(script.searches == 1);
}

TEST_CASE("a refused algorithm gives way to the next, for good") {
  for (const cublasStatus_t refusal :
       {CUBLAS_STATUS_NOT_SUPPORTED, CUBLAS_STATUS_INVALID_VALUE, CUBLAS_STATUS_ARCH_MISMATCH}) {
    const GemmPlan plan = start({.offered = {8, 3, 4, 2}, .failures = {{8, refusal}}});
    CHECK(run(plan));
    CHECK(run(plan));
    CHECK(script.tried == Numbers{8, 4, 4});
  }
}

TEST_CASE("unsplit algorithms follow when the others are unsafe or refused") {
  const GemmPlan plan = start(
      {.offered = {3, 2}, .offered_unsplit = {1}, .failures = {{2, CUBLAS_STATUS_NOT_SUPPORTED}}});
  CHECK(run(plan));
  CHECK(script.tried == Numbers{2, 1});
}

TEST_CASE("a shape with no algorithm left is not asked about again") {
  const GemmPlan plan =
      start({.offered = {2},
             .offered_unsplit = {1},
             .failures = {{1, CUBLAS_STATUS_NOT_SUPPORTED}, {2, CUBLAS_STATUS_NOT_SUPPORTED}}});
  CHECK_FALSE(run(plan));
  CHECK_FALSE(run(plan));
  CHECK(script.tried == Numbers{2, 1});
  CHECK(script.searches == 2);
}

TEST_CASE("a heuristic that rejects the problem is a refusal") {
  for (const cublasStatus_t refusal : {CUBLAS_STATUS_NOT_SUPPORTED, CUBLAS_STATUS_INVALID_VALUE}) {
    CHECK_FALSE(run(start({.offered = {1}, .of_heuristic = refusal})));
    CHECK(script.tried.empty());
  }
}

TEST_CASE("any other failure raises, and costs the shape nothing") {
  const GemmPlan plan = start({.offered = {2, 1},
                               .of_heuristic = CUBLAS_STATUS_ALLOC_FAILED,
                               .failures = {{2, CUBLAS_STATUS_EXECUTION_FAILED}}});
  CHECK_THROWS_AS(run(plan), std::runtime_error);
  script.of_heuristic = CUBLAS_STATUS_SUCCESS;
  CHECK_THROWS_AS(run(plan), std::runtime_error);
  script.failures.clear();
  CHECK(run(plan));
  CHECK(script.tried == Numbers{2, 2});
}

}  // namespace torchfp8::cuda
