// The operators that measure amaxes and turn them into scales.
#include "core/history.h"
#include "core/recipe.h"
#include "ops/kernels/operators.h"
#include "ops/support/device.h"

namespace torchfp8::ops {
namespace {

Tensor empty_floats(c10::SymIntArrayRef size, const Tensor& like) {
  return allocate(size, at::kFloat, like);
}

// Fills `result`, which `rows` and `columns` point into.
void measure_tiles(const Kernels& kernels, at::TensorList stack, const Tensor& result,
                   const Orientation& rows, const Orientation& columns) {
  const StackView view(stack);
  if (view.rows == 0 || view.bands[0].matrix.columns == 0) {
    result.zero_();
    return;
  }
  view.for_each_band({.rows = rows, .columns = columns},
                     [&](const QuantizeJob& job) { kernels.quantize(job); });
}

Tensor tensor_amax(const Tensor& x) {
  const Tensor candidates = amax_candidates(x, std::nullopt, 0);
  Tensor result = empty_floats({}, x);
  on_device(x.device(), [&](const Kernels& kernels) {
    kernels.amax_candidates(MatrixView(candidates).matrix, nullptr, writable<float>(result), 1);
  });
  return result;
}

}  // namespace

Tensor amax(const Tensor& x, at::IntArrayRef tile_size) {
  checked_dtype(x.scalar_type(), "x");
  TORCH_CHECK_VALUE(tile_size.size() == 2, "tile is ", tile_size, ". Pass (rows, columns).");
  const Tile tile = checked_tile(tile_size[0], tile_size[1]);
  if (tile.is_tensor()) {
    return tensor_amax(x);
  }
  Tensor result = empty_floats({tile_count(row_count(x.sym_sizes()), tile.rows),
                                tile_count(column_count(x.sym_sizes()), tile.columns)},
                               x);
  on_device(x.device(), [&](const Kernels& kernels) {
    measure_tiles(kernels, x, result,
                  {.scaling = {.tile = tile}, .tile_amax = writable<float>(result)}, {});
  });
  return result;
}

// With `step`, the history's amax for `operand` stands in, once there is one.
Tensor stack_amax_candidates(at::TensorList stack, const OptionalTensor& step, int64_t operand) {
  StackView::checked_height(stack);
  TORCH_CHECK_VALUE(stack.size() <= kAmaxCandidates, "the stack has ", stack.size(),
                    " matrices, past the limit of ", kAmaxCandidates, ". Split it.");
  if (is_given(step)) {
    check_floats(*step, "step", stack[0]);
    check_count(*step, "step", kStepSize);
    TORCH_CHECK_VALUE(0 <= operand && operand < kOperands, "operand is ", operand,
                      ". Use 0, 1 or 2.");
  }
  Tensor candidates = empty_floats({kAmaxCandidates}, stack[0]);
  on_device(stack[0].device(), [&](const Kernels& kernels) {
    const Tensor known = packed(or_undefined(step));
    // A candidate is a block of the grid, so each matrix gets one, and more by its size.
    const int64_t spare = kAmaxCandidates - std::ssize(stack);
    const int64_t rows = StackView::checked_height(stack).expect_int();
    int64_t first = 0;
    for (const Tensor& x : stack) {
      const MatrixView view(x);
      const int64_t count = &x == &stack.back()
                                ? kAmaxCandidates - first
                                : 1 + (spare * view.matrix.rows / std::max<int64_t>(rows, 1));
      kernels.amax_candidates(view.matrix,
                              known.defined() ? readable<float>(known) + operand : nullptr,
                              writable<float>(candidates) + first, static_cast<int>(count));
      first += count;
    }
  });
  return candidates;
}

Tensor amax_candidates(const Tensor& x, const OptionalTensor& step, int64_t operand) {
  return stack_amax_candidates(x, step, operand);
}

// Each row's amax, then each column's, from one read.
Tensor stack_line_amax(at::TensorList stack) {
  const SymInt rows = StackView::checked_height(stack);
  Tensor result = empty_floats({rows + column_count(stack[0].sym_sizes())}, stack[0]);
  on_device(result.device(), [&](const Kernels& kernels) {
    constexpr Scaling kByLine{.tile = {.rows = 1, .columns = 0}};
    float* first = writable<float>(result);
    measure_tiles(kernels, stack, result, {.scaling = kByLine, .tile_amax = first},
                  {.scaling = kByLine, .tile_amax = first + rows.expect_int()});
  });
  return result;
}

Tensor line_amax(const Tensor& x) { return stack_line_amax(x); }

std::tuple<Tensor, Tensor> scale(const Tensor& amax, std::string_view scaling_text) {
  const Scaling scaling = parse_scaling(scaling_text);
  check_floats(amax, "amax", amax);
  const Tensor scales = empty_floats(amax.sym_sizes(), amax);
  const Tensor multipliers = empty_floats(amax.sym_sizes(), amax);
  on_device(amax.device(), [&](const Kernels& kernels) {
    kernels.scale(readable<float>(amax.contiguous()), amax.numel(), scaling,
                  writable<float>(scales), writable<float>(multipliers));
  });
  return {scales, multipliers};
}

}  // namespace torchfp8::ops
