// Norms and activations from their definitions, in doubles. Each result comes with the most that
// fp32 arithmetic, and then rounding to the output's dtype, may move it.
#pragma once

#include <utility>

#include "core/activation_job.h"
#include "support/reference.h"

namespace torchfp8::test::reference {

struct Approximation {
  Floats values;
  Floats bounds;
};

struct NormGradients {
  Approximation x;
  Approximation weight;
  Approximation bias;
};

struct Norm {
  Values x;
  Floats weight;  // Empty if absent, as is the bias.
  Floats bias;
  bool centered;
  Dtype dtype;
  Dtype normalized_dtype = Dtype::kFloat32;
  float epsilon = 1e-3F;

  Approximation forward() const;
  NormGradients backward(const Values& grad) const;
};

struct Activated {
  Activation activation;
  Values gate;
  Values up;  // Ones if absent.
  Dtype dtype;

  Approximation forward() const;
  // The gradients of gate and of up.
  std::pair<Approximation, Approximation> backward(const Values& grad) const;
};

}  // namespace torchfp8::test::reference
