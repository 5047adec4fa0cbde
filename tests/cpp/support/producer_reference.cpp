#include "support/producer_reference.h"

#include <cmath>
#include <numbers>

#include "support/inputs.h"

namespace torchfp8::test::reference {
namespace {

constexpr double kArithmetic = 2e-6;  // The error of fp32, as a share of the terms' magnitudes.

struct Estimate {
  double value = 0;
  double error = 0;
};

Estimate operator+(Estimate a, Estimate b) { return {a.value + b.value, a.error + b.error}; }
Estimate operator-(Estimate a, Estimate b) { return {a.value - b.value, a.error + b.error}; }

Estimate operator*(Estimate a, Estimate b) {
  const double value = a.value * b.value;
  return {value, (a.error * std::abs(b.value)) + (b.error * std::abs(a.value)) +
                     (kArithmetic * std::abs(value))};
}

// A step that rounds in mid-calculation is exact, unless its error straddles a boundary.
Estimate rounded(Estimate x, Dtype dtype) {
  const auto low = static_cast<float>(x.value - x.error);
  const auto high = static_cast<float>(x.value + x.error);
  if (dtype == Dtype::kFloat32 || !std::isfinite(low + high)) {
    return x;
  }
  const Floats ends = unpack(pack({low, high}, dtype), dtype);
  return {(double{ends[0]} + ends[1]) / 2, (double{ends[1]} - ends[0]) / 2};
}

void append(Approximation& result, Estimate x, Dtype dtype) {
  const double underflow = dtype == Dtype::kFloat16 ? 0x1p-25 : 1e-33;
  // The expected value is itself kept in fp32.
  const double rounding = (rounding_error(dtype) + 0x1p-23) * (std::abs(x.value) + x.error);
  const double bound = x.error + rounding + underflow;
  result.values.push_back(static_cast<float>(x.value));
  result.bounds.push_back(std::isfinite(bound) ? static_cast<float>(bound) : 0);
}

Estimate element(const Floats& parameter, int64_t column, double if_absent) {
  return {parameter.empty() ? if_absent : parameter[column]};
}

struct NormalizedRow {
  NormalizedRow(const Norm& norm, int64_t row) {
    const int64_t width = norm.x.columns;
    const Estimate share{1 / static_cast<double>(width)};
    Estimate mean;
    for (int64_t j = 0; norm.centered && j < width; ++j) {
      mean = mean + (Estimate{norm.x.at(row, j)} * share);
    }
    double variance = 0;
    for (int64_t j = 0; j < width; ++j) {
      variance += std::pow(norm.x.at(row, j) - mean.value, 2) * share.value;
    }
    const double inverse = 1 / std::sqrt(variance + norm.epsilon);
    inverse_deviation = {inverse, inverse * (kArithmetic + std::pow(mean.error * inverse, 2))};
    for (int64_t j = 0; j < width; ++j) {
      values.push_back((Estimate{norm.x.at(row, j)} - mean) * inverse_deviation);
    }
  }

  Estimate inverse_deviation;
  std::vector<Estimate> values;
};

// The share of x that passes, and that share's derivative.
std::pair<Estimate, Estimate> opening(Activation activation, double x) {
  if (activation == Activation::kGelu) {
    const double density = std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi);
    constexpr double kTailError = 3e-7;  // Of the kernels' formula, in fp32.
    return {{std::erfc(-x / std::numbers::sqrt2) / 2, kTailError}, {density, kArithmetic * 0.4}};
  }
  if (activation == Activation::kSquaredRelu) {
    return {{std::max(x, 0.0), 0}, {x > 0 ? 1.0 : 0.0, 0}};
  }
  const double root = 2 * std::sqrt(2 / std::numbers::pi);
  const bool is_silu = activation == Activation::kSilu;
  const double logit = is_silu ? x : root * (x + (0.044715 * x * x * x));
  const double open = 1 / (1 + std::exp(-logit));
  const double rise =
      open / (1 + std::exp(logit)) * (is_silu ? 1 : root * (1 + (0.134145 * x * x)));
  // The logit's own rounding passes through the exponential.
  const double share = kArithmetic + (0x1p-22 * std::min(std::abs(logit), 100.0));
  return {{open, share * open}, {rise, share * rise}};
}

}  // namespace

Approximation Norm::forward() const {
  Approximation y;
  for (int64_t i = 0; i < x.rows; ++i) {
    const NormalizedRow row(*this, i);
    for (int64_t j = 0; j < x.columns; ++j) {
      const Estimate normalized = rounded(row.values[j], normalized_dtype);
      append(y, (normalized * element(weight, j, 1)) + element(bias, j, 0), dtype);
    }
  }
  return y;
}

NormGradients Norm::backward(const Values& grad) const {
  NormGradients result;
  std::vector<Estimate> of_weight(x.columns);
  std::vector<Estimate> of_bias(x.columns);
  const Estimate share{1 / static_cast<double>(x.columns)};
  for (int64_t i = 0; i < x.rows; ++i) {
    const NormalizedRow row(*this, i);
    const auto incoming = [&](int64_t j) {
      return Estimate{grad.at(i, j)} * element(weight, j, 1);
    };
    Estimate through_mean;
    Estimate through_variance;
    for (int64_t j = 0; j < x.columns; ++j) {
      through_mean = through_mean + (centered ? incoming(j) * share : Estimate{});
      through_variance = through_variance + (incoming(j) * row.values[j] * share);
      of_weight[j] = of_weight[j] + (Estimate{grad.at(i, j)} * row.values[j]);
      of_bias[j] = of_bias[j] + (Estimate{grad.at(i, j)} * Estimate{1});
    }
    for (int64_t j = 0; j < x.columns; ++j) {
      const Estimate slope = incoming(j) - through_mean - (row.values[j] * through_variance);
      append(result.x, slope * row.inverse_deviation, dtype);
    }
  }
  for (int64_t j = 0; j < x.columns; ++j) {
    append(result.weight, of_weight[j], Dtype::kFloat32);
    append(result.bias, of_bias[j], Dtype::kFloat32);
  }
  return result;
}

Approximation Activated::forward() const {
  Approximation y;
  for (size_t i = 0; i < gate.elements.size(); ++i) {
    const Estimate value = Estimate{gate.elements[i]} * opening(activation, gate.elements[i]).first;
    append(y, rounded(value, dtype) * Estimate{up.elements[i]}, dtype);
  }
  return y;
}

std::pair<Approximation, Approximation> Activated::backward(const Values& grad) const {
  std::pair<Approximation, Approximation> result;
  for (size_t i = 0; i < gate.elements.size(); ++i) {
    const Estimate g{gate.elements[i]};
    const auto [open, rise] = opening(activation, g.value);
    const Estimate slope = open + (g * rise);
    append(result.first, Estimate{grad.elements[i]} * Estimate{up.elements[i]} * slope, dtype);
    append(result.second, Estimate{grad.elements[i]} * g * open, dtype);
  }
  return result;
}

}  // namespace torchfp8::test::reference
