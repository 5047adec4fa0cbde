// The experts' gate against its formula in doubles, and a stored stack's second cast.
#include <catch2/catch_test_macros.hpp>
#include <cmath>

#include "core/recipe.h"
#include "support/groups.h"

namespace torchfp8::test {
namespace {

// An idle group, one row, more than a band, and spare rows.
const Offsets kEnds{0, 1, 141, 150};
constexpr int64_t kRows = 153;
constexpr int64_t kGroups = 4;

Values scaled_to(Values x, float largest, Dtype dtype) {
  const float factor = largest / reference::amax(x.elements);
  for (float& element : x.elements) {
    element = std::cbrt(element * factor / largest) * largest;  // So that many are near it.
  }
  x.elements = reference::unpack(reference::pack(x.elements, dtype), dtype);
  return x;
}

struct Expected {
  Values result;
  Floats row_sums = Floats(kRows);
  Floats row_magnitudes = Floats(kRows);
};

struct Problem {
  Problem(const Gate& given, int64_t hidden, Dtype type, bool backward)
      : gate(given),
        width(hidden),
        dtype(type),
        is_backward(backward),
        gate_up(scaled_to(random_values(kRows, 2 * width), 4, dtype)),
        saved(reference::quantize(gate_up, kSavedScaling)),
        bias(scaled_to(random_values(kGroups, 2 * width), 1, dtype)),
        grad(scaled_to(random_values(kRows, width), 2, dtype)),
        weights(scaled_to(random_values(1, kRows), 1, Dtype::kFloat32)) {}

  Expected expected() const {
    const Values x = is_backward ? saved.dequantized() : gate_up;
    Expected out{.result = {kRows, is_backward ? 2 * width : width}};
    for (int64_t row = 0, group = 0; row < kEnds.back(); ++row) {
      while (row >= kEnds[group]) {
        ++group;
      }
      for (int64_t i = 0; i < width; ++i) {
        const int64_t gate_at = gate.is_interleaved ? 2 * i : i;
        const int64_t up_at = gate.is_interleaved ? gate_at + 1 : i + width;
        const double given = x.at(row, gate_at) + bias.at(group, gate_at);
        const double up = x.at(row, up_at) + bias.at(group, up_at);
        const double g = std::min<double>(given, gate.limit);
        const double u = std::clamp<double>(up, -gate.limit, gate.limit) + gate.up_offset;
        const double open =
            1 / (1 + std::exp(-g * (gate.curve.linear + (gate.curve.cubic * g * g))));
        const double rise = gate.curve.linear + (3 * gate.curve.cubic * g * g);
        const double slope = given > gate.limit ? 0 : open + (g * open * (1 - open) * rise);
        const double weight = weights.at(0, row);
        if (!is_backward) {
          out.result.at(row, i) = static_cast<float>(weight * g * open * u);
          continue;
        }
        const double of_hidden = weight * grad.at(row, i);
        out.result.at(row, gate_at) = static_cast<float>(of_hidden * slope * u);
        out.result.at(row, up_at) =
            static_cast<float>(std::abs(up) > gate.limit ? 0 : of_hidden * g * open);
        out.row_sums[row] += static_cast<float>(grad.at(row, i) * g * open * u);
        out.row_magnitudes[row] += static_cast<float>(std::abs(grad.at(row, i) * g * open * u));
      }
    }
    return out;
  }

  Gate gate;
  int64_t width;
  Dtype dtype;
  bool is_backward;
  Values gate_up;
  reference::Fp8Matrix saved;
  Values bias;
  Values grad;
  Values weights;
};

Floats bounds_of(Floats magnitudes, float share) {
  for (float& each : magnitudes) {
    each = (std::abs(each) * share) + 1e-5F;
  }
  return magnitudes;
}

// Adds the `count` consecutive rows of `partial` from `first` on.
Floats sum_of_rows(const Floats& partial, int64_t width, int64_t first, int64_t count) {
  Floats sums(width);
  for (int64_t i = 0; i < count * width; ++i) {
    sums[i % width] += partial[(first * width) + i];
  }
  return sums;
}

void check_gate(const Problem& problem, const Scaling& scaling) {
  const Expected expected = problem.expected();
  const Dtype dtype = problem.dtype;
  const int64_t width = expected.result.columns;
  for (const Backend& backend : backends()) {
    CAPTURE(backend.name, to_text(scaling), dtype, problem.width, problem.is_backward,
            problem.gate.is_interleaved);
    const Table table(backend, kEnds, kRows);
    const Stored gate_up(backend, problem.gate_up, dtype);
    const Stored bias(backend, problem.bias, dtype);
    const Stored grad(backend, problem.grad, dtype);
    const Buffer<uint8_t> codes(backend, problem.saved.data);
    const Buffer<uint8_t> scales(backend, problem.saved.scale);
    const Buffer<float> weights(backend, problem.weights.elements);
    const Buffer<uint8_t> values(backend, Bytes(kRows * width * element_bytes(dtype)));
    const Buffer<float> column_sums(backend, Floats(most_bands(kRows, kGroups) * width));
    const Buffer<float> row_sums(backend, Floats(ceil_div(width, kBlock) * kRows));
    const GroupedQuantizeJob shape{.x = {.dtype = dtype, .rows = kRows, .columns = width},
                                   .table = table.view()};
    const Casts casts(backend, shape, scaling, [&](const GroupedQuantizeJob& result) {
      backend.kernels->gate(
          {.gate = problem.gate,
           .is_backward = problem.is_backward,
           .result = result,
           .gate_up = gate_up.matrix.data,
           .saved = {codes.data(), scales.data(), kSavedScaling, {padded(kRows), width}},
           .grad = grad.matrix.data,
           .bias = bias.matrix.data,
           .row_weights = weights.data(),
           .values = values.data(),
           .column_sums = column_sums.data(),
           .row_sums = problem.is_backward ? row_sums.data() : nullptr});
    });

    const Values actual{kRows, width, reference::unpack(values.read(), dtype)};
    CHECK(difference(actual.elements, expected.result.elements,
                     bounds_of(expected.result.elements, rounding_error(dtype) + 1e-5F)) == "");
    CHECK(difference(sum_of_rows(row_sums.read(), kRows, 0, ceil_div(width, kBlock)),
                     expected.row_sums, bounds_of(expected.row_magnitudes, 1e-5F)) == "");
    // The third group has the third and fourth bands.
    CHECK(difference(sum_of_rows(column_sums.read(), width, 2, 2),
                     sum_of_rows(actual.elements, width, 1, 140), Floats(width, 1e-3F)) == "");
    check_casts_of_tokens(casts, actual, kEnds, scaling);
  }
}

}  // namespace

TEST_CASE("the gate's results are its formula's, and are cast by group", "[gate][short]") {
  const Gate gpt_oss{.curve = {1.702F, 0}, .limit = 3, .up_offset = 1, .is_interleaved = true};
  const Gate gelu{.curve = Logistic::of(Activation::kGeluTanh), .limit = 2.5};
  size_t turn = 0;
  for (const Gate& gate : {Gate{}, gpt_oss, gelu}) {
    for (const bool is_backward : {false, true}) {
      // At 72, gate's and up's gradients meet within a block, and the last block is partial.
      for (const int64_t width : {8, is_backward ? 72 : 136}) {
        check_gate(Problem(gate, width, kDtypes[turn % kDtypes.size()], is_backward),
                   {.tile = kTiles[turn % kTiles.size()], .rounding = Rounding::kE8M0});
        ++turn;
      }
    }
  }
}

TEST_CASE("a stored stack is cast from its bytes as from its values", "[groups][short]") {
  constexpr int64_t kCount = 2;
  constexpr int64_t kHeight = 131;
  constexpr int64_t kWidth = 139;
  for (size_t turn = 0; turn < kTiles.size(); ++turn) {
    const Scaling from{kFormats[turn % 2], kTiles[turn], Rounding::kE8M0};
    const Scaling to{.tile = kTiles[(turn + 1) % kTiles.size()], .rounding = Rounding::kE8M0};
    const auto stored = reference::quantize(random_values(kCount * kHeight, kWidth), from);
    const Values padded_values = stored.dequantized();
    Values values{kCount * kHeight, kWidth};
    for (int64_t i = 0; i < std::ssize(values.elements); ++i) {
      values.elements[i] = padded_values.at(i / kWidth, i % kWidth);
    }
    for (const Backend& backend : backends()) {
      CAPTURE(backend.name, to_text(from));
      const Buffer<uint8_t> codes(backend, stored.data);
      const Buffer<uint8_t> scales(backend, stored.scale);
      const Quantized source{
          codes.data(), scales.data(), from, {padded(values.rows), padded(kWidth)}};
      const GroupedQuantizeJob shape{.x = {.rows = kHeight, .columns = kWidth},
                                     .table = {nullptr, kCount}};
      const Casts casts(backend, shape, to, [&](const GroupedQuantizeJob& result) {
        backend.kernels->requantize({source, result});
      });
      check_casts_of_stack(casts, values, kCount, to);
    }
  }
}

}  // namespace torchfp8::test
