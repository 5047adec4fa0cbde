// A linear layer and its cross-entropy, a chunk of tokens at a time, as one pure operator.
//
// The loop is inside the operator, so a compiler neither unrolls it nor guards on its length, and
// nothing that caches results meets the logits, which are overwritten by their gradient.
#pragma once

#include <array>

#include "ops/autograd/operand.h"

namespace torchfp8::ops {

// Each token's loss, then the gradients of their sum by hidden, weight and bias. All are fp32, and
// the gradients are multiplied by gradient_gain(dtype).
using ChunkedLoss = std::tuple<Tensor, OptionalTensor, OptionalTensor, OptionalTensor>;

// A probability would underflow in fp16, and a loss scaler's factor arrives only in backward.
constexpr float gradient_gain(at::ScalarType dtype) { return dtype == at::kHalf ? 0x1p15F : 1; }

// `hidden` is [tokens, features], `weight` [classes, features] and `labels` [tokens]. The logits
// have `dtype`. A `softcap` of 0 is none, and a `chunk` of 0 lets the device choose.
//
// FP8 GEMMs read the weight from `weight_casts`: data and scale of its rowwise cast, then of its
// colwise one. See Note [Centring the head] for the three arguments after it.
ChunkedLoss loss_in_chunks(const Tensor& hidden, const Tensor& weight, const OptionalTensor& bias,
                           const Tensor& labels, const c10::List<OptionalTensor>& weight_casts,
                           const OptionalTensor& mean_row, const OptionalTensor& centred_hidden,
                           const OptionalTensor& offsets, int64_t ignore_index, double softcap,
                           std::string_view recipe, at::ScalarType dtype,
                           std::array<bool, 3> wanted, int64_t chunk);

}  // namespace torchfp8::ops
