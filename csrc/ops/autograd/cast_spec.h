// Which scaling each operand of a linear layer gets. Python reads it from here too.
#pragma once

#include "core/recipe.h"

namespace torchfp8::ops {

// How to quantize a matrix, and how its transpose. An absent orientation is not needed.
struct CastSpec {
  std::optional<Scaling> rowwise;
  std::optional<Scaling> colwise;

  bool any() const { return rowwise || colwise; }
  bool has_tile(Tile tile) const {
    return (rowwise && rowwise->tile == tile) || (colwise && colwise->tile == tile);
  }
  // What a producer of the matrix should measure for this cast, as its `report` argument.
  std::string_view report() const {
    if (has_tile({.rows = 1, .columns = 0})) {
      return "lines";
    }
    return has_tile({}) ? "tensor" : "none";
  }
};

struct LayerCasts {
  CastSpec input;
  CastSpec weight;
  CastSpec grad_output;
};

// The casts for the output, and for each of the two gradients that is wanted.
inline LayerCasts casts_for(const Recipe& recipe, bool grad_input, bool grad_weight) {
  LayerCasts casts;
  if (recipe.output) {
    casts.input.rowwise = recipe.output->a;
    casts.weight.rowwise = recipe.output->b;
  }
  if (recipe.grad_input && grad_input) {
    casts.grad_output.rowwise = recipe.grad_input->a;
    casts.weight.colwise = recipe.grad_input->b;
  }
  if (recipe.grad_weight && grad_weight) {
    casts.grad_output.colwise = recipe.grad_weight->a;
    casts.input.colwise = recipe.grad_weight->b;
  }
  return casts;
}

}  // namespace torchfp8::ops
