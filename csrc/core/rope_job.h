// What lies between attention's projections and its scores, as plain data: for each head of q and
// k an optional RMSNorm, then the rotary embedding. v is only copied, so that the projections'
// packed output can be freed, and its gradient is written whole.
#pragma once

#include "core/normalization.h"

namespace torchfp8 {

// A thread of the CUDA kernel holds two vectors of 8 elements, and a head lies within a warp. So a
// head's width and its rotated part are multiples of this, and rows are aligned to 16 bytes.
constexpr int kHeadMultiple = 16;
constexpr int kWidestHead = 512;

// [sequences, length, heads, head_dim], whose last dimension is contiguous. Strides are in
// elements.
template <class Pointer>
struct Heads {
  Pointer data = nullptr;
  int64_t sequence_stride = 0;
  int64_t position_stride = 0;
  int64_t head_stride = 0;

  TORCHFP8_INLINE int64_t offset(int64_t sequence, int64_t position, int head) const {
    return (sequence * sequence_stride) + (position * position_stride) + (head * head_stride);
  }
};

enum RopePartName : uint8_t { kQuery, kKey, kValue, kRopeParts };

struct RopePart {
  int heads;
  Heads<const void*> source;  // In backward, the gradient of forward's target.
  Heads<void*> target;
  Parameter norm_weight;          // q and k both have one, or neither. v has none.
  Heads<const void*> norm_input;  // Forward's source, for the norm's backward.
};

// Element i of a head's first `rotary_dim` is paired with the one that is half of that away:
//   first  = first  * cos[i] - second * sin[i]
//   second = second * cos[j] + first  * sin[j],  with j = i + rotary_dim / 2.
// There is at least one token, and there are fewer than 2^31.
struct RopeJob {
  Dtype dtype;
  int64_t sequences;
  int64_t length;
  int head_dim;
  int rotary_dim;
  Parameter cos;  // [sequences, length, rotary_dim], or one for all sequences.
  Parameter sin;
  int64_t table_sequence_stride;
  float epsilon;
  bool is_backward;
  RopePart parts[kRopeParts];
  // With norms, backward writes [Kernels::rope_shares(job), 2, head_dim], to be summed over its
  // first dimension: the gradients of q's weight and of k's.
  float* grad_weight_shares = nullptr;

  TORCHFP8_INLINE bool has_norms() const { return parts[kQuery].norm_weight.data != nullptr; }
  TORCHFP8_INLINE int64_t table_offset(int64_t sequence, int64_t position) const {
    return (sequence * table_sequence_stride) + (position * rotary_dim);
  }
};

}  // namespace torchfp8
