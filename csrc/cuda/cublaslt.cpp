#include "cuda/cublaslt.h"

#include <cuda_runtime_api.h>

#include <array>
#include <map>
#include <mutex>
#include <span>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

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

// With each of these the library declines a problem or an algorithm before it launches anything.
bool is_refusal(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE ||
         status == CUBLAS_STATUS_ARCH_MISMATCH;
}

// One shape's descriptors, and its safe algorithms that the library has not yet refused.
class Prepared {
 public:
  Prepared(const GemmShape& shape, int device)
      : handle_(handle_of(device)), capability_(hardware_of(device).capability), gemm_(shape) {}

  bool run(const GemmPlan& plan, cudaStream_t stream, const WorkspaceSource& workspace) {
    gemm_.point_at(plan);  // The heuristic too looks at the pointers, for their alignment.
    while (!algorithms_.empty() || searches_ < kSearches) {
      if (algorithms_.empty()) {
        search(plan.shape);
      } else if (try_best(plan, stream, workspace)) {
        return true;
      } else {
        algorithms_.erase(algorithms_.begin());
      }
    }
    return false;
  }

 private:
  // The second is for algorithms that do not split K, which the first one's best may crowd out.
  static constexpr int kSearches = 2;

  void search(const GemmShape& shape) {
    const auto preference = make_preference(shape, capability_);
    if (searches_ > 0) {
      set<uint32_t>(preference.get(), CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                    CUBLASLT_REDUCTION_SCHEME_NONE);
    }
    std::array<cublasLtMatmulHeuristicResult_t, kHeuristicResults> results{};
    int count = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle_, gemm_.operation.get(), gemm_.a.get(), gemm_.b.get(), gemm_.d.get(), gemm_.d.get(),
        preference.get(), kHeuristicResults, results.data(), &count);
    if (!is_refusal(status)) {
      check(status, "cublasLtMatmulAlgoGetHeuristic");
      for (const auto& result : std::span(results).first(count)) {
        if (result.state == CUBLAS_STATUS_SUCCESS &&
            is_safe_split(shape.k, split_count(result.algo))) {
          algorithms_.push_back(result);
        }
      }
    }
    ++searches_;
  }

  bool try_best(const GemmPlan& plan, cudaStream_t stream, const WorkspaceSource& workspace) const {
    const cublasLtMatmulHeuristicResult_t& best = algorithms_.front();
    const size_t bytes = best.workspaceSize;
    const float alpha = 1;
    // C's scale is never set, and so is 1. With 0, cuBLAS 13.1 can hang on sm_90 (CUB-9627).
    const float beta = plan.shape.accumulates ? 1 : 0;
    const cublasStatus_t status =
        cublasLtMatmul(handle_, gemm_.operation.get(), &alpha, plan.a, gemm_.a.get(), plan.b,
                       gemm_.b.get(), &beta, plan.c, gemm_.d.get(), plan.d, gemm_.d.get(),
                       &best.algo, bytes > 0 ? workspace(bytes) : nullptr, bytes, stream);
    if (is_refusal(status)) {
      return false;
    }
    check(status, "cublasLtMatmul");
    return true;
  }

  cublasLtHandle_t handle_;
  int capability_;
  Descriptors gemm_;
  std::vector<cublasLtMatmulHeuristicResult_t> algorithms_;  // The best comes first.
  int searches_ = 0;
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
  return cache.try_emplace(key, plan.shape, device).first->second;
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
  return prepared(plan, device).run(plan, stream, workspace);
}

}  // namespace torchfp8::cuda
