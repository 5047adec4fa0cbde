// Rounds a weight to FP8 without losing a small change to values that came from FP8.
//
// Note [Weights on FP8's grid]
// Neighbouring e4m3 values lie 6% to 12% apart, and a fine-tune's change is mostly smaller.
// Rounding to nearest would give back the old codes, so such values are rounded stochastically. Any
// other weight is rounded to nearest, which has less error. The values show which kind a weight is:
// as it is stored or exported, and as it is converted or loaded, for the casts of each step.
#pragma once

#include "core/kernels.h"
#include "ops/support/tensors.h"

namespace torchfp8::ops {

// Replaces the codes of `cast`, which is x's rowwise one, by stochastic ones. x is not empty.
void round_again(const Kernels& kernels, const StackView& x, const Fp8& cast);

}  // namespace torchfp8::ops
