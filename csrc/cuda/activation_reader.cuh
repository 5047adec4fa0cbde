// Reads the activation's inputs for a loop that takes one row a turn, and so stays small. While a
// row is computed, the next is on its way to the registers, and later ones to the L2 cache.
#pragma once

#include "cuda/activation.cuh"

namespace torchfp8::cuda {

// Walks down eight columns of one input, `step` rows at a time. It starts within the matrix.
template <Dtype kDtype, bool kMayBeAbsent = false>
class InputWalker {
 public:
  __device__ __forceinline__ InputWalker(const ActivationInput& input, bool is_fp8, int64_t row,
                                         int64_t column, int step)
      : exists_(!kMayBeAbsent || input.exists()),
        held_(is_fp8 ? Octet<kDtype>{{kCodesOfOne, kCodesOfOne, to_bits(1.0F)}} : ones<kDtype>()) {
    if (!exists_) {
      return;
    }
    const Matrix& x = input.x;
    const int bytes = is_fp8 ? 1 : element_bytes(kDtype);
    const int64_t pitch = is_fp8 ? padded(x.columns) : x.row_stride * bytes;
    data_ = static_cast<const char*>(x.data) + (row * pitch) + (column * bytes);
    stride_ = anew(step * pitch);  // Or the compiler multiplies again for each row.
    if (is_fp8) {
      constexpr Scaling kScaling = kSavedScaling;
      scale_ = input.scale + scale_index(kScaling, {x.rows, x.columns}, row, column / kBlock);
      scale_stride_ = step;
    }
  }

  __device__ __forceinline__ void prefetch(int steps_ahead) const {
    if (exists_) {
      prefetch_global(data_ + (steps_ahead * stride_));
    }
  }

  __device__ __forceinline__ void advance() {
    data_ += stride_;
    scale_ += scale_stride_;
  }

  __device__ __forceinline__ void load_values() {
    if (exists_) {
      held_ = Octet<kDtype>::load(data_, 0);
    }
  }

  // Sixteen threads read the same scale, through the L1 cache: that is no bulk traffic.
  __device__ __forceinline__ void load_codes() {
    if (exists_) {
      const uint2 codes = load_global(reinterpret_cast<const uint2*>(data_));
      held_.words[0] = codes.x;
      held_.words[1] = codes.y;
      held_.words[2] = to_bits(*scale_);
    }
  }

  __device__ __forceinline__ const Octet<kDtype>& values() const { return held_; }
  __device__ __forceinline__ Floats decoded() const {
    return Floats::decoded({held_.words[0], held_.words[1]}, from_bits(held_.words[2]));
  }

 private:
  static constexpr uint32_t kCodesOfOne = 0x38383838;

  bool exists_;
  Octet<kDtype> held_;  // Ones until the first load. Codes take two words, and their scale a third.
  const char* data_ = nullptr;
  int64_t stride_ = 0;
  const float* scale_ = nullptr;
  int scale_stride_ = 0;
};

template <Dtype kDtype>
struct ForwardInputs {
  Octet<kDtype> gate;
  Octet<kDtype> up;
};

// A thread's eight columns of all inputs. It starts with the load of `row`, which must exist.
template <Dtype kDtype, bool kBackward>
class RowReader {
 public:
  __device__ __forceinline__ RowReader(const ActivationJob& job, int64_t row, int64_t column,
                                       int step)
      : is_fp8_(kBackward && job.gate.scale != nullptr),
        gate_(job.gate, is_fp8_, row, column, step),
        up_(job.up, is_fp8_, row, column, step),
        grad_({kBackward ? job.grad : job.gate.x}, false, row, column, step) {
    load();
  }

  // Counts from the row that take() gives next. The one asked for must exist.
  __device__ __forceinline__ void prefetch(int steps_ahead) const {
    gate_.prefetch(steps_ahead);
    up_.prefetch(steps_ahead);
    if constexpr (kBackward) {
      grad_.prefetch(steps_ahead);
    }
  }

  // Gives a row, and starts to load the next into the registers that it leaves.
  __device__ __forceinline__ auto take(bool has_next) {
    const auto inputs = held();
    if (has_next) {
      gate_.advance();
      up_.advance();
      grad_.advance();
      load();
    }
    return inputs;
  }

 private:
  __device__ __forceinline__ auto held() const {
    if constexpr (kBackward) {
      Floats grad = Floats::of(grad_.values());
#pragma unroll
      for (float& each : grad.at) {  // Widened later, it would need a copy to survive the load.
        each = from_bits(anew(to_bits(each)));
      }
      return is_fp8_ ? BackwardInputs{gate_.decoded(), up_.decoded(), grad}
                     : BackwardInputs{Floats::of(gate_.values()), Floats::of(up_.values()), grad};
    } else {
      return ForwardInputs<kDtype>{gate_.values(), up_.values()};
    }
  }

  __device__ __forceinline__ void load() {
    if (is_fp8_) {
      gate_.load_codes();
      up_.load_codes();
    } else {
      gate_.load_values();
      up_.load_values();
    }
    if constexpr (kBackward) {
      grad_.load_values();
    }
  }

  bool is_fp8_;
  InputWalker<kDtype> gate_;
  InputWalker<kDtype, /*kMayBeAbsent=*/true> up_;
  InputWalker<kDtype> grad_;
};

}  // namespace torchfp8::cuda
