// What a process has learned of one device's cuBLASLt, by checking a small product in each mode.
#pragma once

#include <array>
#include <atomic>

#include "cuda/gemm_plan.h"

namespace torchfp8::cuda {

enum class Verdict : uint8_t {
  kUnchecked,
  kRight,
  kWrong,
  kRefused,  // The library ran none of the products that would check it.
};

inline bool has_failed(Verdict verdict) {
  return verdict == Verdict::kWrong || verdict == Verdict::kRefused;
}

// The rescaled route's unscaled product is mode 0. Each pair of tiles is a native mode.
inline size_t mode_of(Route route, const Scaling& a, const Scaling& b) {
  const auto kind = [](Tile tile) -> size_t {
    if (tile.spans_axis()) {
      return tile.is_tensor() ? 0 : 1;
    }
    if (tile.is_square()) {
      return 2;
    }
    return tile.columns == kBlock ? 3 : 4;
  };
  return route == Route::kRescaled ? 0 : 1 + (5 * kind(a.tile)) + kind(b.tile);
}
// After them comes torch's grouped GEMM, of which a device has one kind at most.
constexpr size_t kGroupedMode = 1 + (5 * 5);
// Then each native mode again, with beta = 1.
inline size_t accumulating_mode_of(const Scaling& a, const Scaling& b) {
  return kGroupedMode + mode_of(Route::kNative, a, b);
}
using ModeVerdicts = std::array<std::atomic<Verdict>, 2 * kGroupedMode>;

// The route to take when `route`, which is not the emulated one, fails.
inline Route next_slower(Route route, const Scaling& a, const Scaling& b) {
  const bool has_row_scales =
      a.tile.spans_axis() && b.tile.spans_axis() && !(a.tile.is_tensor() && b.tile.is_tensor());
  return route == Route::kNative && has_row_scales ? Route::kRescaled : Route::kEmulated;
}

// choose_route(), less the modes that have failed their check.
inline Route trusted_route(const Hardware& hardware, const ModeVerdicts& verdicts, const Scaling& a,
                           const Scaling& b) {
  Route route = choose_route(hardware, a, b);
  while (route != Route::kEmulated && has_failed(verdicts[mode_of(route, a, b)])) {
    route = next_slower(route, a, b);
  }
  return route;
}

}  // namespace torchfp8::cuda
