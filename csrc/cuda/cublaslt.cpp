#include "cuda/cublaslt.h"

#include <cuda_runtime_api.h>

#include <array>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <unordered_map>

namespace torchfp8::cuda {
namespace {

constexpr size_t kMostCachedShapes = 4096;  // Token counts may differ at every step.
constexpr int kHeuristicResults = 8;

static_assert(static_cast<int>(ScaleMode::kVec32) == CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0);

void check(cublasStatus_t status, const char* call) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw std::runtime_error(std::string("torchfp8: ") + call + " failed with " +
                             cublasLtGetStatusName(status));
  }
}

void check(cudaError_t status, const char* action, int device) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("torchfp8 could not ") + action + " CUDA device " +
                             std::to_string(device) + ": " + cudaGetErrorString(status));
  }
}

// The library checks an attribute's size, so each caller names the type.
template <class T>
void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute,
         std::type_identity_t<T> value) {
  check(cublasLtMatmulDescSetAttribute(operation, attribute, static_cast<const void*>(&value),
                                       sizeof(T)),
        "cublasLtMatmulDescSetAttribute");
}

template <class T>
void set(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t attribute,
         std::type_identity_t<T> value) {
  check(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof(T)),
        "cublasLtMatmulPreferenceSetAttribute");
}

cudaDataType_t library_type(Format format) {
  return format == Format::kE4M3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
}

cudaDataType_t library_type(Dtype dtype) {
  if (dtype == Dtype::kFloat32) {
    return CUDA_R_32F;
  }
  return dtype == Dtype::kBFloat16 ? CUDA_R_16BF : CUDA_R_16F;
}

Owned<cublasLtMatrixLayout_t> make_layout(cudaDataType_t type, int64_t rows, int64_t columns) {
  cublasLtMatrixLayout_t layout = nullptr;
  check(cublasLtMatrixLayoutCreate(&layout, type, rows, columns, rows),
        "cublasLtMatrixLayoutCreate");
  return {layout, cublasLtMatrixLayoutDestroy};
}

Owned<cublasLtMatmulDesc_t> make_operation() {
  cublasLtMatmulDesc_t operation = nullptr;
  check(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
        "cublasLtMatmulDescCreate");
  return {operation, cublasLtMatmulDescDestroy};
}

// Handles are thread-safe, and are never destroyed: at exit the driver may already be gone.
cublasLtHandle_t handle_of(int device) {
  // The library needs a current context. A new thread, such as autograd's, may have none: torch's
  // device guard skips this call when the device is already the thread's default.
  check(cudaSetDevice(device), "select", device);
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& handle = handles[device];
  if (handle == nullptr) {
    cublasLtHandle_t created = nullptr;
    check(cublasLtCreate(&created), "cublasLtCreate");
    handle = created;
  }
  return handle;
}

int split_count(const cublasLtMatmulAlgo_t& algorithm) {
  int32_t splits = 1;
  size_t written = 0;
  check(cublasLtMatmulAlgoConfigGetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &splits,
                                             sizeof splits, &written),
        "cublasLtMatmulAlgoConfigGetAttribute");
  return splits;
}

std::optional<cublasLtMatmulHeuristicResult_t> best_safe_algorithm(
    cublasLtHandle_t handle, const Descriptors& gemm, cublasLtMatmulPreference_t preference,
    int64_t k) {
  std::array<cublasLtMatmulHeuristicResult_t, kHeuristicResults> results{};
  int count = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle, gemm.operation.get(), gemm.a.get(), gemm.b.get(), gemm.d.get(), gemm.d.get(),
      preference, kHeuristicResults, results.data(), &count);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) {
    return std::nullopt;
  }
  check(status, "cublasLtMatmulAlgoGetHeuristic");
  for (const auto& result : std::span(results).first(count)) {
    if (result.state == CUBLAS_STATUS_SUCCESS && is_safe_split(k, split_count(result.algo))) {
      return result;
    }
  }
  return std::nullopt;
}

struct Prepared {
  Prepared(const GemmPlan& plan, int device) : handle(handle_of(device)), gemm(plan.shape) {
    gemm.point_at(plan);  // The heuristic looks at the pointers' alignment.
    const auto preference = make_preference(plan.shape, hardware_of(device).capability);
    algorithm = best_safe_algorithm(handle, gemm, preference.get(), plan.shape.k);
    if (!algorithm) {
      set<uint32_t>(preference.get(), CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                    CUBLASLT_REDUCTION_SCHEME_NONE);
      algorithm = best_safe_algorithm(handle, gemm, preference.get(), plan.shape.k);
    }
  }

  cublasLtHandle_t handle;
  Descriptors gemm;
  std::optional<cublasLtMatmulHeuristicResult_t> algorithm;
};

struct Key {
  GemmShape shape;
  int device;
  bool operator==(const Key&) const = default;
};

struct HashBySize {
  size_t operator()(const Key& key) const {
    constexpr size_t kPrime = 1000003;
    return (((static_cast<size_t>(key.shape.m) * kPrime) + key.shape.n) * kPrime) + key.shape.k;
  }
};

// One cache for each thread, since every call writes its pointers into the descriptor.
Prepared& prepared(const GemmPlan& plan, int device) {
  thread_local std::unordered_map<Key, Prepared, HashBySize> cache;
  const Key key{.shape = plan.shape, .device = device};
  if (cache.size() >= kMostCachedShapes && !cache.contains(key)) {
    cache.clear();
  }
  return cache.try_emplace(key, plan, device).first->second;
}

}  // namespace

Owned<cublasLtMatmulPreference_t> make_preference(const GemmShape& shape, int capability) {
  cublasLtMatmulPreference_t preference = nullptr;
  check(cublasLtMatmulPreferenceCreate(&preference), "cublasLtMatmulPreferenceCreate");
  Owned<cublasLtMatmulPreference_t> owned{preference, cublasLtMatmulPreferenceDestroy};
  const uint64_t mebibytes = capability >= 90 ? 32 : 4;
  set<uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, mebibytes << 20U);
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, shape.a_alignment);
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, shape.b_alignment);
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, shape.d_alignment);
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, shape.d_alignment);
  // The other schemes round the partial sums of a split K to the output's type.
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  return owned;
}

Descriptors::Descriptors(const GemmShape& shape)
    : operation(make_operation()),
      a(make_layout(library_type(shape.a_format), shape.k, shape.m)),
      b(make_layout(library_type(shape.b_format), shape.k, shape.n)),
      d(make_layout(library_type(shape.d_type), shape.m, shape.n)) {
  cublasLtMatmulDesc_t op = operation.get();
  set<int32_t>(op, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  set<int32_t>(op, CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_N);
  set<int8_t>(op, CUBLASLT_MATMUL_DESC_FAST_ACCUM, shape.fast_accum ? 1 : 0);
  if (shape.a_mode != ScaleMode::kScalar) {
    set<int32_t>(op, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, static_cast<int32_t>(shape.a_mode));
    set<int32_t>(op, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, static_cast<int32_t>(shape.b_mode));
  }
  if (shape.has_bias) {
    set<uint32_t>(op, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set<int32_t>(op, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, library_type(shape.d_type));
  }
}

void Descriptors::point_at(const GemmPlan& plan) const {
  set<const void*>(operation.get(), CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, plan.a_scale);
  set<const void*>(operation.get(), CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, plan.b_scale);
  if (plan.shape.has_bias) {
    set<const void*>(operation.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, plan.bias);
  }
}

Hardware hardware_of(int device) {
  thread_local std::map<int, Hardware> known;
  if (const auto found = known.find(device); found != known.end()) {
    return found->second;
  }
  const auto attribute = [device](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device), "query", device);
    return value;
  };
  const Hardware hardware{.capability = (10 * attribute(cudaDevAttrComputeCapabilityMajor)) +
                                        attribute(cudaDevAttrComputeCapabilityMinor),
                          .library = static_cast<int64_t>(cublasLtGetVersion())};
  return known[device] = hardware;
}

bool run_gemm(const GemmPlan& plan, int device, cudaStream_t stream,
              const WorkspaceSource& workspace) {
  auto& [handle, gemm, algorithm] = prepared(plan, device);
  if (!algorithm) {
    return false;
  }
  gemm.point_at(plan);
  const size_t bytes = algorithm->workspaceSize;
  const float alpha = 1;
  const float beta = 0;
  const cublasStatus_t status =
      cublasLtMatmul(handle, gemm.operation.get(), &alpha, plan.a, gemm.a.get(), plan.b,
                     gemm.b.get(), &beta, plan.d, gemm.d.get(), plan.d, gemm.d.get(),
                     &algorithm->algo, bytes > 0 ? workspace(bytes) : nullptr, bytes, stream);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) {
    algorithm.reset();  // Later calls need not ask again.
    return false;
  }
  check(status, "cublasLtMatmul");
  return true;
}

}  // namespace torchfp8::cuda
