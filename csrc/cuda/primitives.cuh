// Loads, conversions and reductions that the kernels share.
#pragma once

#include "core/quantize_job.h"
#include "cuda/platform.cuh"

namespace torchfp8::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffU;
constexpr int kOctet = 8;

// Eight consecutive elements, kept as they lie in memory: 16-bit ones take half the registers.
template <Dtype kDtype>
struct Octet {
  static constexpr int kBytes = element_bytes(kDtype);
  static constexpr int kWords = 2 * kBytes;
  uint32_t words[kWords];

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (kDtype == Dtype::kFloat32) {
      return from_bits(words[i]);
    } else if constexpr (kDtype == Dtype::kBFloat16) {
      return from_bits(i % 2 == 0 ? words[i / 2] << 16U : words[i / 2] & 0xffff0000U);
    } else {
      __half_raw half;
      half.x = static_cast<uint16_t>(i % 2 == 0 ? words[i / 2] : words[i / 2] >> 16U);
      return __half2float(half);
    }
  }

  // Rounds to nearest even.
  static __device__ __forceinline__ Octet from(const float (&values)[kOctet]) {
    Octet octet;
#pragma unroll
    for (size_t i = 0; i < kWords; ++i) {
      if constexpr (kDtype == Dtype::kFloat32) {
        octet.words[i] = to_bits(values[i]);
      } else if constexpr (kDtype == Dtype::kBFloat16) {
        const __nv_bfloat162_raw pair = __floats2bfloat162_rn(values[2 * i], values[(2 * i) + 1]);
        octet.words[i] = pair.x | (static_cast<uint32_t>(pair.y) << 16U);
      } else {
        const __half2_raw pair = __floats2half2_rn(values[2 * i], values[(2 * i) + 1]);
        octet.words[i] = pair.x | (static_cast<uint32_t>(pair.y) << 16U);
      }
    }
    return octet;
  }

  // a * b + c for the elements of three words.
  static __device__ __forceinline__ uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
    if constexpr (kDtype == Dtype::kFloat32) {
      return to_bits(fmaf(from_bits(a), from_bits(b), from_bits(c)));
    } else {
      return kDtype == Dtype::kBFloat16 ? fma_bfloat16x2(a, b, c) : fma_float16x2(a, b, c);
    }
  }

  // The rounded products. Those of 16-bit elements are exact in fp32, so multiplying them in pairs
  // gives the same bits.
  __device__ __forceinline__ Octet times(const Octet& other) const {
    constexpr uint32_t kNegativeZeros = kBytes == 2 ? 0x80008000 : 0x80000000;
    Octet product;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      product.words[i] = multiply_add(words[i], other.words[i], kNegativeZeros);
    }
    return product;
  }

  // x * 0 + x, which changes only infinities. A cast would saturate them, and so hide them.
  __device__ __forceinline__ Octet with_nan_for_infinity() const {
    Octet result;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      result.words[i] = multiply_add(words[i], 0, words[i]);
    }
    return result;
  }

  // `offset` is in elements, and lands on a 16-byte boundary.
  static __device__ __forceinline__ Octet load(const void* base, int64_t offset) {
    const auto* source =
        reinterpret_cast<const uint4*>(static_cast<const char*>(base) + (offset * kBytes));
    Octet octet;
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      const uint4 vector = load_global(source + (i / 4));
      octet.words[i] = vector.x;
      octet.words[i + 1] = vector.y;
      octet.words[i + 2] = vector.z;
      octet.words[i + 3] = vector.w;
    }
    return octet;
  }

  // 16-bit elements that start `shift` bytes past a 16-byte boundary, cut out of the two vectors
  // that hold them. Those reach up to 7 elements before the octet and 8 after it.
  static __device__ __forceinline__ Octet load_shifted(const void* base, int64_t offset,
                                                       unsigned shift) {
    static_assert(kBytes == 2);
    const char* first = static_cast<const char*>(base) + (offset * kBytes);
    const Octet low = load(first - shift, 0);
    const Octet high = load(first - shift, kOctet);
    uint32_t window[] = {low.words[0],  low.words[1],  low.words[2],  low.words[3],
                         high.words[0], high.words[1], high.words[2], high.words[3]};
    // By 8 bytes, by 4, then by 2: an index known only at run time would leave the registers.
#pragma unroll
    for (int i = 0; i < 6; ++i) {
      window[i] = (shift & 8U) != 0 ? window[i + 2] : window[i];
    }
#pragma unroll
    for (int i = 0; i < 5; ++i) {
      window[i] = (shift & 4U) != 0 ? window[i + 1] : window[i];
    }
    Octet octet;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      octet.words[i] = __byte_perm(window[i], window[i + 1], (shift & 2U) != 0 ? 0x5432 : 0x3210);
    }
    return octet;
  }

  // Stores the first `count` elements, one by one.
  __device__ __forceinline__ void scatter(void* base, int64_t offset, int64_t count) const {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (i < count) {
        if constexpr (kDtype == Dtype::kFloat32) {
          store_global(static_cast<uint32_t*>(base) + offset + i, words[i]);
        } else {
          const uint32_t half = i % 2 == 0 ? words[i / 2] : words[i / 2] >> 16U;
          store_global(static_cast<uint16_t*>(base) + offset + i, static_cast<uint16_t>(half));
        }
      }
    }
  }

  __device__ __forceinline__ void store(void* base, int64_t offset) const {
    auto* target = reinterpret_cast<uint4*>(static_cast<char*>(base) + (offset * kBytes));
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      store_global(target + (i / 4), uint4{words[i], words[i + 1], words[i + 2], words[i + 3]});
    }
  }

  // Element by element, for edges and scattered columns. Zeros follow the first `count`.
  static __device__ __forceinline__ Octet gather(const void* base, int64_t offset, int64_t stride,
                                                 int64_t count) {
    Octet octet{};
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (i < count) {
        if constexpr (kDtype == Dtype::kFloat32) {
          octet.words[i] = load_global(static_cast<const uint32_t*>(base) + offset);
        } else {
          const uint32_t half = load_global(static_cast<const uint16_t*>(base) + offset);
          octet.words[i / 2] |= i % 2 == 0 ? half : half << 16U;
        }
      }
      offset += stride;
    }
    return octet;
  }

  // The larger magnitudes of two words. 16-bit elements compare in pairs, without being widened.
  // Here and below, `kHasSigns` is false for what is magnitudes already.
  template <bool kHasSigns>
  static __device__ __forceinline__ uint32_t peak(uint32_t so_far, uint32_t word) {
    if constexpr (kDtype == Dtype::kFloat32) {
      return larger(so_far, kHasSigns ? word & 0x7fffffffU : word);
    } else {
      return __vmaxu2(so_far, kHasSigns ? word & 0x7fff7fffU : word);
    }
  }

  // Raises each element, a magnitude, to the magnitude of other's.
  template <bool kHasSigns = true>
  __device__ __forceinline__ void raise_to(const Octet& other) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      words[i] = peak<kHasSigns>(words[i], other.words[i]);
    }
  }

  template <bool kHasSigns = true>
  __device__ __forceinline__ uint32_t amax() const {
    Octet top{};
#pragma unroll
    for (const uint32_t word : words) {
      top.words[0] = peak<kHasSigns>(top.words[0], word);
    }
    return larger(magnitude(top[0]), magnitude(top[1]));
  }
};

// An octet for each thread of a block, in shared memory. A thread reads only what it has put, so
// that takes no barrier. Adjacent threads have adjacent vectors, and so meet no bank twice.
template <Dtype kDtype, int kThreads>
class SharedOctets {
 public:
  __device__ __forceinline__ void put(const Octet<kDtype>& octet) {
#pragma unroll
    for (int i = 0; i < Octet<kDtype>::kWords; i += 4) {
      vectors_[i / 4][threadIdx.x] = {octet.words[i], octet.words[i + 1], octet.words[i + 2],
                                      octet.words[i + 3]};
    }
  }

  __device__ __forceinline__ Octet<kDtype> get() const {
    Octet<kDtype> octet;
#pragma unroll
    for (int i = 0; i < Octet<kDtype>::kWords; i += 4) {
      const uint4 vector = vectors_[i / 4][threadIdx.x];
      octet.words[i] = vector.x;
      octet.words[i + 1] = vector.y;
      octet.words[i + 2] = vector.z;
      octet.words[i + 3] = vector.w;
    }
    return octet;
  }

 private:
  uint4 vectors_[Octet<kDtype>::kWords / 4][kThreads];
};

// Whether every row can be read with 16-byte loads.
inline bool is_vectorizable(const Matrix& x) {
  return x.column_stride == 1 && reinterpret_cast<uintptr_t>(x.data) % sizeof(uint4) == 0 &&
         (x.rows == 1 || x.row_stride * element_bytes(x.dtype) % sizeof(uint4) == 0);
}

// The `shift` of every octet in a row of adjacent 16-bit elements. It repeats every eight rows.
__device__ __forceinline__ unsigned shift_of_row(const Matrix& x, int64_t row) {
  return (reinterpret_cast<uintptr_t>(x.data) + (2 * row * x.row_stride)) % sizeof(uint4);
}

// Whether load_shifted, from this column of a row of adjacent elements, stays within the row.
__device__ __forceinline__ bool has_room_to_shift(const Matrix& x, int64_t column) {
  return column >= kOctet && column + kOctet + kOctet <= x.columns;
}

// The octet that starts at (row, column), with zeros outside the matrix.
template <Dtype kDtype>
__device__ __forceinline__ Octet<kDtype> load_octet(const Matrix& x, bool vectorizable, int64_t row,
                                                    int64_t column) {
  const int64_t count = row < x.rows ? x.columns - column : 0;
  const int64_t offset = (row * x.row_stride) + (column * x.column_stride);
  return vectorizable && count >= kOctet
             ? Octet<kDtype>::load(x.data, offset)
             : Octet<kDtype>::gather(x.data, offset, x.column_stride, count);
}

// Eight FP8 codes from four paired hardware conversions.
template <Format kFormat>
__device__ __forceinline__ uint2 encode_octet(const float (&values)[kOctet]) {
  constexpr __nv_fp8_interpretation_t kKind = kFormat == Format::kE4M3 ? __NV_E4M3 : __NV_E5M2;
  uint32_t pairs[kOctet / 2];
#pragma unroll
  for (int i = 0; i < kOctet; i += 2) {
    pairs[i / 2] =
        __nv_cvt_float2_to_fp8x2(float2{values[i], values[i + 1]}, __NV_SATFINITE, kKind);
  }
  return {pairs[0] | (pairs[1] << 16U), pairs[2] | (pairs[3] << 16U)};
}

// The two codes in the low half of `codes`.
__device__ __forceinline__ float2 decode_pair(uint32_t codes, Format format) {
  const auto pair = static_cast<__nv_fp8x2_storage_t>(codes);
  return __half22float2(format == Format::kE4M3 ? __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3)
                                                : __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E5M2));
}

// The whole warp calls this together, and every lane gets the same bits.
__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// The whole block calls this with its amax. A grid of fewer than `count` blocks repeats them.
__device__ __forceinline__ void write_candidates(float* candidates, int count, uint32_t amax) {
  const int blocks = static_cast<int>(gridDim.x);
  const int first = static_cast<int>(blockIdx.x + (threadIdx.x * blocks));
#pragma unroll 1
  for (int i = first; i < count; i += static_cast<int>(blockDim.x) * blocks) {
    candidates[i] = from_bits(amax);
  }
}

// A maximum over a thread block, in shared memory. Every thread calls put(); get() follows a
// barrier, which is the caller's so that several reductions can share one.
template <int kThreads>
struct BlockMax {
  uint32_t of_warp[kThreads / kWarp];

  __device__ __forceinline__ void put(uint32_t value) {
    value = warp_max(value);
    if (threadIdx.x % kWarp == 0) {
      of_warp[threadIdx.x / kWarp] = value;
    }
  }

  __device__ __forceinline__ void put_all(const float* values, int64_t count) {
    uint32_t result = 0;
#pragma unroll 2
    for (int64_t i = threadIdx.x; i < count; i += kThreads) {
      result = larger(result, magnitude(values[i]));
    }
    put(result);
  }

  __device__ __forceinline__ uint32_t get() const {
    uint32_t result = 0;
#pragma unroll
    for (const uint32_t value : of_warp) {
      result = larger(result, value);
    }
    return result;
  }
};

// Calls `function.operator()<dtype>()`.
template <class Function>
void with_dtype(Dtype dtype, const Function& function) {
  switch (dtype) {
    case Dtype::kFloat32:
      return function.template operator()<Dtype::kFloat32>();
    case Dtype::kBFloat16:
      return function.template operator()<Dtype::kBFloat16>();
    case Dtype::kFloat16:
      return function.template operator()<Dtype::kFloat16>();
  }
}

}  // namespace torchfp8::cuda
