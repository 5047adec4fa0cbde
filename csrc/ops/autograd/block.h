// The one autograd Function of dense layers. Each stage in brackets is optional:
//
//   input ─► [norm] ─► first layers ─► [activation ─► down] ─► [+ residual]
//
// A Linear is one first layer; q, k and v are a stack of three; an MLP has every stage; and a norm
// may stand alone. The last stage adds the residual as it writes its output. In backward, the first
// stage adds the gradients that reach the input by other ways.
#pragma once

#include "ops/autograd/activation_stage.h"
#include "ops/autograd/norm_stage.h"

namespace torchfp8::ops {

struct BlockCall {
  Tensor input;
  Operand input_operand;  // Only without a norm: Note [Operands].
  std::optional<Norm> norm;
  // With an activation, the last is `down`, and before it come gate and up, or one layer.
  c10::SmallVector<Layer, 3> layers;
  Tensor merged_amaxes;  // The maxima of the first layers' delayed amaxes, if they have any.
  bool stacks = false;   // Whether the layers are one projection: Note [Stacks].
  std::optional<ActivationStage> activation;
  Tensor residual;  // It may be the input itself.
  // These follow the results, for other code to read: the input for a residual that is added later,
  // and the norm's output for an adapter. Their gradients so come back to be added here.
  bool returns_input = false;
  bool returns_normalized = false;
  std::string_view recipe;
  bool compiling = false;
  bool grad_is_cast = false;
};

// One result for each of the last stage's projections, or the norm's if there are no layers.
std::vector<Tensor> run_block(const BlockCall& call);

}  // namespace torchfp8::ops
