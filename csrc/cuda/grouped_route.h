// Which experts' products aten::_scaled_grouped_mm takes. The others are one GEMM for each expert.
#pragma once

#include "core/groups.h"
#include "core/recipe.h"
#include "cuda/mode_verdicts.h"

namespace torchfp8::cuda {

// torch sets up its groups in one thread block.
constexpr int64_t kMostGroupsInOneGemm = 1023;

struct GroupedGemm {
  Scaling a;
  Scaling b;
  int64_t groups;
  int64_t depth;  // With its padding. Where the groups lie along it, any one of theirs.
};

inline bool has_grouped_gemm(const Hardware& hardware, const GroupedGemm& gemm) {
  if (gemm.a.format != Format::kE4M3 || gemm.b.format != Format::kE4M3 ||
      gemm.groups > kMostGroupsInOneGemm) {
    return false;
  }
  if (gemm.a.tile.is_row() && gemm.b.tile.is_row()) {
    return hardware.capability == 90;
  }
  // torch counts the MX scales of a row by rounding down.
  return gemm.a.is_mx() && gemm.b.is_mx() && hardware.capability / 10 == 10 && gemm.depth % 32 == 0;
}

// Note [The spilling tile]
// On sm_90, torch picks its tile by the product's average sides (ScaledGroupMM.cu, as of 2.11).
// With both sides of the output over 128, and fewer than two of M, N and K at 2048, it takes
// 128x256x64, which spills registers unless it accumulates fast.
//
// - An input's gradient then accumulates fast, if the output does: both sum over a weight's side.
// - A weight's gradient sums over any number of tokens, and must not. But torch takes K to be its
//   left operand's row length over the groups, and reads only what the offsets name. So that
//   operand gets unused columns, and the product the tile of 128x128x128. This needs one long side.
constexpr int64_t kLongSide = 2048;
constexpr int64_t kMostBytesAgainstSpills = int64_t{1} << 30;

// Whether the number of tokens decides it, for weights with these sides.
inline bool may_take_spilling_tile(int64_t outputs, int64_t inputs) {
  return smaller(outputs, inputs) > kBlock && smaller(outputs, inputs) < kLongSide;
}

// The least row length of the left operand of those weights' gradient, which has `outputs` rows.
// 0 if none would help, or if it would take too much memory.
inline int64_t depth_against_spills(const Gemm& gemm, int64_t outputs, int64_t inputs,
                                    int64_t groups) {
  const bool helps = gemm.a.tile.is_row() && !gemm.fast_accum &&
                     may_take_spilling_tile(outputs, inputs) &&
                     larger(outputs, inputs) >= kLongSide;
  const int64_t depth = kLongSide * groups;
  return helps && outputs * depth <= kMostBytesAgainstSpills ? depth : 0;
}

// has_grouped_gemm(), unless that GEMM has failed its check.
inline bool trusts_grouped_gemm(const Hardware& hardware, const ModeVerdicts& verdicts,
                                const GroupedGemm& gemm) {
  return has_grouped_gemm(hardware, gemm) && !has_failed(verdicts[kGroupedMode]);
}

}  // namespace torchfp8::cuda
