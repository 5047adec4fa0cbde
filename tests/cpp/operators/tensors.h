// Test values as tensors, and short forms of the operators that both files here call.
#pragma once

#include <ATen/ops/from_blob.h>

#include "ops/kernels/operators.h"
#include "support/inputs.h"

namespace torchfp8::test {

using at::Tensor;

inline Tensor to_tensor(Values values, at::ScalarType dtype) {
  return at::from_blob(values.elements.data(), {values.rows, values.columns})
      .to(dtype, /*non_blocking=*/false, /*copy=*/true);
}

inline ops::QuantizeResult quantize(const Tensor& x, std::string_view rows,
                                    ops::OptionalText columns = {},
                                    const ops::OptionalTensor& amax = {}, bool extras = false) {
  return ops::quantize(x, rows, columns, amax, amax, extras, extras);
}

}  // namespace torchfp8::test
