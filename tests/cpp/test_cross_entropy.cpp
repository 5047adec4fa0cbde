// The cross-entropy kernels against the definition, evaluated in doubles.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <limits>

#include "support/inputs.h"

namespace torchfp8::test {
namespace {

constexpr int64_t kIgnored = -100;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Problem {
  Values logits;
  std::vector<int64_t> labels;
  Dtype dtype = Dtype::kFloat32;
  float softcap = 0;
  Floats offsets;
  float gain = 1;
  bool label_apart = false;
};

struct Outcome {
  Floats losses;
  Values rows;
  Floats label_gradients;
  Floats sums;
  Floats amaxes;
};

Values logits_within(float limit, int64_t rows, int64_t classes, Dtype dtype) {
  Values logits = random_values(rows, classes);
  for (float& logit : logits.elements) {
    logit = limit * std::sin(1000 * logit);
  }
  logits.elements = reference::unpack(reference::pack(logits.elements, dtype), dtype);
  return logits;
}

// The room past each row's end holds NaN, so that counting it spoils the result.
Outcome run(const Backend& backend, const Problem& problem) {
  const int64_t rows = problem.logits.rows;
  const int64_t classes = problem.logits.columns;
  const int64_t stride = reference::groups(classes, 8) * 8;
  Floats spaced(rows * stride, kNan);
  for (int64_t i = 0; i < rows * classes; ++i) {
    spaced[(i / classes * stride) + (i % classes)] = problem.logits.elements[i];
  }
  const Buffer<uint8_t> logits(backend, reference::pack(spaced, problem.dtype));
  const Buffer<int64_t> labels(backend, problem.labels);
  const Buffer<float> offsets(backend, problem.offsets);
  const Buffer<float> losses(backend, rows);
  const int64_t apart = problem.label_apart ? rows : 0;
  const Buffer<float> label_gradients(backend, apart);
  const Buffer<float> sums(backend, apart);
  const Buffer<float> amaxes(backend, apart);
  backend.kernels->cross_entropy({.logits = logits.data(),
                                  .dtype = problem.dtype,
                                  .rows = rows,
                                  .classes = classes,
                                  .row_stride = stride,
                                  .labels = labels.data(),
                                  .ignore_index = kIgnored,
                                  .softcap = problem.softcap,
                                  .offsets = offsets.data(),
                                  .losses = losses.data(),
                                  .gain = problem.gain,
                                  .label_gradients = label_gradients.data(),
                                  .sums = sums.data(),
                                  .amaxes = amaxes.data()});
  spaced = reference::unpack(logits.read(), problem.dtype);
  Values written{rows, classes};
  for (int64_t i = 0; i < rows * classes; ++i) {
    written.elements[i] = spaced[(i / classes * stride) + (i % classes)];
  }
  return {losses.read(), written, label_gradients.read(), sums.read(), amaxes.read()};
}

// Appends one row's results. Its amax is left out, as that depends on the rounding.
void define_row(const Problem& problem, int64_t row, Outcome& outcome) {
  const int64_t label = problem.labels[row];
  const double cap = problem.softcap;
  std::vector<double> logits;
  for (int64_t column = 0; column < problem.logits.columns; ++column) {
    const double stored = problem.logits.at(row, column);
    const double offset = problem.offsets.empty() ? 0 : problem.offsets[row];
    logits.push_back(cap > 0 ? cap * std::tanh((stored + offset) / cap) : stored);
  }
  double total = 0;
  for (const double logit : logits) {
    total += std::exp(logit);
  }
  double at_label = 0;
  double sum = 0;
  for (int64_t column = 0; label != kIgnored && column < problem.logits.columns; ++column) {
    const double slope = cap > 0 ? 1 - std::pow(logits[column] / cap, 2) : 1;
    const double gradient =
        ((std::exp(logits[column]) / total) - (column == label ? 1 : 0)) * slope * problem.gain;
    (column == label ? at_label : sum) += gradient;
    outcome.rows.at(row, column) =
        column == label && problem.label_apart ? 0 : static_cast<float>(gradient);
  }
  outcome.losses.push_back(label == kIgnored ? 0
                                             : static_cast<float>(std::log(total) - logits[label]));
  outcome.label_gradients.push_back(static_cast<float>(at_label));
  outcome.sums.push_back(static_cast<float>(sum));
}

std::string beyond(const Floats& actual, const Floats& expected, float relative, float absolute) {
  Floats bounds;
  for (const float value : expected) {
    bounds.push_back((std::abs(value) * relative) + absolute);
  }
  return difference(actual, expected, bounds);
}

void check_against_definition(const Problem& problem) {
  constexpr float kArithmetic = 2e-5F;
  Outcome expected{.rows = {problem.logits.rows, problem.logits.columns}};
  for (int64_t row = 0; row < problem.logits.rows; ++row) {
    define_row(problem, row, expected);
  }
  const float smallest = problem.dtype == Dtype::kFloat16 ? 0x1p-25F : 0;
  for (const Backend& backend : backends()) {
    CAPTURE(backend.name, problem.logits.columns, problem.dtype, problem.softcap,
            problem.label_apart);
    const Outcome actual = run(backend, problem);
    CHECK(beyond(actual.losses, expected.losses, 1e-6F, 2e-6F) == "");
    CHECK(beyond(actual.rows.elements, expected.rows.elements,
                 rounding_error(problem.dtype) + kArithmetic, smallest) == "");
    if (problem.label_apart) {
      CHECK(beyond(actual.label_gradients, expected.label_gradients, kArithmetic, 0) == "");
      CHECK(beyond(actual.sums, expected.sums, kArithmetic, 0) == "");
      CHECK(difference(actual.amaxes, reference::tile_amaxes(actual.rows, {1, 0})) == "");
    }
  }
}

}  // namespace

TEST_CASE("logits become their loss and its gradient", "[cross_entropy][short]") {
  for (const Dtype dtype : kDtypes) {
    for (const bool label_apart : {false, true}) {
      for (const float softcap : {0.0F, 6.0F}) {
        check_against_definition({.logits = logits_within(8, 4, 301, dtype),
                                  .labels = {0, kIgnored, 300, 77},
                                  .dtype = dtype,
                                  .softcap = softcap,
                                  .offsets = label_apart ? Floats{1, 2, -3, 0.5F} : Floats{},
                                  .gain = dtype == Dtype::kFloat16 ? 0x1p15F : 1,
                                  .label_apart = label_apart});
      }
    }
  }
}

TEST_CASE("any number of classes works", "[cross_entropy]") {
  // One octet, and each side of what a thread block takes in one sweep and in one batch.
  for (const int64_t classes : {1, 8, 4096, 4097, 8192, 8193, 16384, 16385, 32768, 70001}) {
    check_against_definition({.logits = logits_within(8, 2, classes, Dtype::kBFloat16),
                              .labels = {classes - 1, classes / 3},
                              .dtype = Dtype::kBFloat16,
                              .label_apart = true});
  }
}

TEST_CASE("a long row's start is as right as its end", "[cross_entropy]") {
  // Shared memory keeps as much of it as the GPU has room for, and the harness has two by turns.
  for (const Dtype dtype : {Dtype::kBFloat16, Dtype::kFloat32}) {
    const int64_t classes = 256'514 / element_bytes(dtype);
    for (const float softcap : {0.0F, 6.0F}) {
      for (const int64_t label : {int64_t{5}, classes / 3}) {
        check_against_definition({.logits = logits_within(8, 1, classes, dtype),
                                  .labels = {label},
                                  .dtype = dtype,
                                  .softcap = softcap,
                                  .label_apart = true});
      }
    }
  }
}

TEST_CASE("extreme logits keep their precision", "[cross_entropy][short]") {
  // Past the range of exp either way, masked classes, and a model that is all but sure.
  const Values logits{4, 3, {200, 199, 190, -200, -201, -190, -kInfinity, 1, -kInfinity, 20, 0, 1}};
  check_against_definition({.logits = logits, .labels = {1, 0, 1, 0}, .label_apart = true});
}

TEST_CASE("without a gain, the logits stay as they are", "[cross_entropy][short]") {
  Problem problem{.logits = logits_within(8, 2, 50, Dtype::kFloat32), .labels = {3, kIgnored}};
  for (const Backend& backend : backends()) {
    CAPTURE(backend.name);
    problem.gain = 1;
    const Floats losses = run(backend, problem).losses;
    problem.gain = 0;
    const Outcome actual = run(backend, problem);
    CHECK(difference(actual.losses, losses) == "");
    CHECK(difference(actual.rows.elements, problem.logits.elements) == "");
  }
}

TEST_CASE("a bad label or logit makes its own row NaN", "[cross_entropy][short]") {
  // The third label would be a class if it were cut to 32 bits.
  Problem problem{.logits = logits_within(8, 7, 20, Dtype::kFloat32),
                  .labels = {20, -1, (int64_t{1} << 32) + 2, 2, 2, 2, 2}};
  problem.logits.at(3, 9) = kNan;
  problem.logits.at(4, 2) = kNan;
  problem.logits.at(5, 9) = kInfinity;
  for (const Backend& backend : backends()) {
    const Outcome actual = run(backend, problem);
    for (int64_t row = 0; row < problem.logits.rows; ++row) {
      CAPTURE(backend.name, row);
      CHECK(std::isnan(actual.losses[row]) == (row < 6));
      CHECK(std::isnan(actual.rows.at(row, 0)) == (row < 6));
    }
  }
}

}  // namespace torchfp8::test
