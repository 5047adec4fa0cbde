// Delayed scaling's state, and the rules by which it moves.
//
// Backward records a step's amaxes in `pending`. The next forward that is no recomputation moves
// them into the history. So every forward of one step sees the same scales, and evaluation records
// nothing. Each buffer is written in one direction only, which compiled graphs need: instead of
// clearing `pending`, forward notes in `seen` how many records it has taken.
#pragma once

#include "core/formats.h"

namespace torchfp8 {

constexpr int kOperands = 3;  // input, weight, grad_output
constexpr int kStepSize = kOperands + 1;

constexpr int kMostHistories = 3;  // In one job: those of q, k and v, or of an MLP.

struct Advance {
  float* history;  // [length, kOperands], newest first; 0 is an empty slot
  int64_t length;
  float* seen;           // [1]
  const float* pending;  // [kStepSize]: the amaxes, then a count of records
  float* step;           // [kStepSize] out: the amaxes to scale by (0: measure), then `seen`
};

// In both jobs, the layers take their turns in order, so one may be there twice.
struct AdvanceJob {
  Advance layers[kMostHistories];
  int count;
  int sharing;    // How many of the first layers read one input.
  float* merged;  // [kStepSize] out, or null: the maxima of their steps.
  bool may_advance;
  bool most_recent;  // Otherwise the history's maximum.
  float headroom;    // 2^margin
};

struct Record {
  struct Measured {
    const float* candidates;
    int64_t count;
  };
  float* pending;
  const float* step;
  Measured operands[kOperands];
};

struct RecordJob {
  Record layers[kMostHistories];
  int count;
};

// The count wraps long before fp32 stops holding it exactly.
TORCHFP8_INLINE float next_count(float count) { return count >= 0x1p22F ? 0 : count + 1; }

TORCHFP8_INLINE float with_headroom(uint32_t amax, float headroom) {
  return from_bits(smaller(magnitude(from_bits(amax) * headroom), kInfinityBits - 1));
}

// What `pending` holds for an operand once `measured` has joined it. Inf and NaN stay out.
TORCHFP8_INLINE float merge_pending(const Record& layer, int operand, uint32_t measured) {
  const bool taken = layer.pending[kOperands] == layer.step[kOperands];
  const uint32_t earlier = taken ? 0 : magnitude(layer.pending[operand]);
  return from_bits(larger(earlier, measured < kInfinityBits ? measured : 0));
}

}  // namespace torchfp8
