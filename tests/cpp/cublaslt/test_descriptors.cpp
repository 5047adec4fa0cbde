// Reads descriptors back from the real library, which needs no GPU for that.
#include <array>
#include <catch2/catch_test_macros.hpp>

#include "cuda/cublaslt.h"

namespace torchfp8::cuda {
namespace {

template <class T, class Handle, class Attribute, class Getter>
T read(const Handle& handle, Attribute attribute, Getter getter) {
  T value{};
  size_t written = 0;
  REQUIRE(getter(handle.get(), attribute, static_cast<void*>(&value), sizeof(T), &written) ==
          CUBLAS_STATUS_SUCCESS);
  return value;
}

template <class T = int32_t>
T read(const Descriptors& gemm, cublasLtMatmulDescAttributes_t attribute) {
  return read<T>(gemm.operation, attribute, cublasLtMatmulDescGetAttribute);
}

// Type, order, rows, columns and leading dimension.
using Layout = std::array<int64_t, 5>;

Layout read(const Owned<cublasLtMatrixLayout_t>& layout) {
  constexpr auto kGet = cublasLtMatrixLayoutGetAttribute;
  return {read<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_TYPE, kGet),
          read<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_ORDER, kGet),
          read<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_ROWS, kGet),
          read<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_COLS, kGet),
          read<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_LD, kGet)};
}

constexpr GemmShape kShape{
    .m = 32, .n = 48, .k = 64, .a_format = Format::kE4M3, .b_format = Format::kE5M2};

}  // namespace

TEST_CASE("descriptors hold a TN product that accumulates in fp32", "[descriptors]") {
  const Descriptors gemm(kShape);
  CHECK(read(gemm.a) == Layout{CUDA_R_8F_E4M3, CUBLASLT_ORDER_COL, 64, 32, 64});
  CHECK(read(gemm.b) == Layout{CUDA_R_8F_E5M2, CUBLASLT_ORDER_COL, 64, 48, 64});
  CHECK(read(gemm.d) == Layout{CUDA_R_32F, CUBLASLT_ORDER_COL, 32, 48, 32});
  CHECK(read(gemm, CUBLASLT_MATMUL_DESC_TRANSA) == CUBLAS_OP_T);
  CHECK(read(gemm, CUBLASLT_MATMUL_DESC_TRANSB) == CUBLAS_OP_N);
  CHECK(read(gemm, CUBLASLT_MATMUL_DESC_COMPUTE_TYPE) == CUBLAS_COMPUTE_32F);
  CHECK(read(gemm, CUBLASLT_MATMUL_DESC_SCALE_TYPE) == CUDA_R_32F);
  CHECK(read(gemm, CUBLASLT_MATMUL_DESC_EPILOGUE) == CUBLASLT_EPILOGUE_DEFAULT);
  CHECK(read<int8_t>(gemm, CUBLASLT_MATMUL_DESC_FAST_ACCUM) == 0);
}

TEST_CASE("descriptors hold each scale mode under the library's name", "[descriptors]") {
  using Named = std::pair<ScaleMode, int32_t>;
  const Named scalar{ScaleMode::kScalar, CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F};
  const Named outer{ScaleMode::kOuterVector, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F};
  const Named vector{ScaleMode::kVec128, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F};
  const Named block{ScaleMode::kBlock128, CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F};
  const Named mx{ScaleMode::kVec32, CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0};
  for (const auto& [a, b] :
       {std::pair{scalar, scalar}, {outer, outer}, {block, vector}, {vector, block}, {mx, mx}}) {
    GemmShape shape = kShape;
    shape.a_mode = a.first;
    shape.b_mode = b.first;
    const Descriptors gemm(shape);
    CHECK(read(gemm, CUBLASLT_MATMUL_DESC_A_SCALE_MODE) == a.second);
    CHECK(read(gemm, CUBLASLT_MATMUL_DESC_B_SCALE_MODE) == b.second);
  }
}

TEST_CASE("descriptors hold the bias and each call's pointers", "[descriptors]") {
  for (const auto& [dtype, type] :
       {std::pair{Dtype::kBFloat16, CUDA_R_16BF}, {Dtype::kFloat16, CUDA_R_16F}}) {
    GemmShape shape = kShape;
    shape.d_type = dtype;
    shape.has_bias = true;
    shape.fast_accum = true;
    const Descriptors gemm(shape);
    CHECK(read(gemm.d)[0] == type);
    CHECK(read(gemm, CUBLASLT_MATMUL_DESC_EPILOGUE) == CUBLASLT_EPILOGUE_BIAS);
    CHECK(read(gemm, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE) == type);
    CHECK(read<int8_t>(gemm, CUBLASLT_MATMUL_DESC_FAST_ACCUM) == 1);
    const std::array<float, 24> memory{};
    for (const float* first : {memory.data(), memory.data() + 12}) {
      gemm.point_at({.shape = shape, .a_scale = first, .b_scale = first + 4, .bias = first + 8});
      CHECK(read<const void*>(gemm, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER) == first);
      CHECK(read<const void*>(gemm, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER) == first + 4);
      CHECK(read<const void*>(gemm, CUBLASLT_MATMUL_DESC_BIAS_POINTER) == first + 8);
    }
  }
}

TEST_CASE("preferences hold the real alignments, and keep split sums in fp32", "[descriptors]") {
  GemmShape shape = kShape;
  shape.a_alignment = 16;
  shape.b_alignment = 32;
  shape.d_alignment = 256;
  const auto preference = make_preference(shape, 90);
  constexpr auto kGet = cublasLtMatmulPreferenceGetAttribute;
  CHECK(read<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, kGet) == 16);
  CHECK(read<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, kGet) == 32);
  CHECK(read<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, kGet) == 256);
  CHECK(read<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, kGet) == 256);
  CHECK(read<uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kGet) == 32U << 20U);
  CHECK(read<int32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, kGet) ==
        CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
}

}  // namespace torchfp8::cuda
