// Which experts' products aten::_scaled_grouped_mm takes. The others are one GEMM for each expert.
#pragma once

#include "core/groups.h"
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

// has_grouped_gemm(), unless that GEMM has failed its check.
inline bool trusts_grouped_gemm(const Hardware& hardware, const ModeVerdicts& verdicts,
                                const GroupedGemm& gemm) {
  return has_grouped_gemm(hardware, gemm) && !has_failed(verdicts[kGroupedMode]);
}

}  // namespace torchfp8::cuda
