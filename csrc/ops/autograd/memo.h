// Remembers amaxes and casts, so that a tensor is not read again for them.
//
// A fact is recalled only for the same elements of the same tensor, at the same version, on the
// same stream. Tensors are held weakly, and each fact has a short, known life. Traced tensors,
// subclasses and inference tensors, which have no version, are never remembered.
#pragma once

#include "ops/autograd/operand.h"

namespace torchfp8::ops {

struct CastRequest {
  Wanted wanted;
  bool delayed;
};

// A scope keeps the latest of each. Casts live until the innermost scope closes, and amaxes until
// the outermost does.
bool can_remember(const Tensor& activation);
void remember_amaxes(const Tensor& activation, const Amaxes& amaxes);
Amaxes recall_amaxes(const Tensor& activation);
void remember_casts(const Tensor& activation, const CastRequest& request, const Casts& casts);
std::optional<Casts> recall_casts(const Tensor& activation, const CastRequest& request);

// These live until the layer's backward takes them, or two newer ones arrive.
void remember_gradient_amaxes(const Tensor& gradient, const Amaxes& amaxes);
Amaxes take_gradient_amaxes(const Tensor& gradient);

// These live between keep_weight_casts() and release_weight_casts().
bool keeps_casts_of(const Tensor& weight);
void remember_weight_casts(const Tensor& weight, const CastRequest& request, const Casts& casts);
// Without `delayed`, either kind of cast will do.
std::optional<Casts> recall_weight_casts(const Tensor& weight, const Wanted& wanted,
                                         std::optional<bool> delayed);

}  // namespace torchfp8::ops
