// Quantizes an operand of a linear layer, reading it no more often than its amax source requires.
#pragma once

#include "core/recipe.h"
#include "ops/support/tensors.h"

namespace torchfp8::ops {

// The orientations that a pass needs.
struct Wanted {
  std::optional<Scaling> rows;
  std::optional<Scaling> columns;

  bool any() const { return rows || columns; }
  bool has_tile(Tile tile) const {
    return (rows && rows->tile == tile) || (columns && columns->tile == tile);
  }
  bool covers(const Wanted& other) const {
    return (!other.rows || other.rows == rows) && (!other.columns || other.columns == columns);
  }
};

// What is known of a tensor before it is quantized. `quantize` measures whatever is missing.
struct Amaxes {
  Tensor tensor;  // Candidates.
  Tensor rows;
  Tensor columns;

  Tensor for_rows(const std::optional<Scaling>& scaling) const;
  Tensor for_columns(const std::optional<Scaling>& scaling) const;
};

// `step` is delayed scaling's, and may be undefined.
Amaxes measure_tensor(const Tensor& x, const Tensor& step, int64_t operand);
Amaxes measure_lines(const Tensor& x);
// `lines` holds the amax of each of x's rows, then of each column.
Amaxes split_lines(const Tensor& x, const Tensor& lines);

struct Casts {
  Fp8 rows;
  Fp8 columns;
  Tensor block_amax;
  Tensor column_sums;
};

struct Extras {
  bool block_amax = false;
  bool column_sums = false;
};

Casts cast_operand(const Tensor& x, const Wanted& wanted, const Amaxes& known, Extras extras);

Tensor multiply(const Fp8& a, const Fp8& b, c10::SymIntArrayRef size, const Tensor& bias,
                at::ScalarType dtype, bool fast_accum);

}  // namespace torchfp8::ops
