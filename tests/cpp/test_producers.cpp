// Norms against their definitions, evaluated in doubles.
#include <catch2/catch_test_macros.hpp>
#include <cmath>

#include "support/inputs.h"
#include "support/producer_reference.h"

namespace torchfp8::test {
namespace {

using reference::Approximation;

enum class Report : uint8_t { kNone, kTensor, kLines };
constexpr std::array kReports{Report::kNone, Report::kTensor, Report::kLines};

// A matrix for a kernel to write, and the amaxes that it reports of it.
class Output {
 public:
  Output(const Backend& backend, const Matrix& shape, Report report = Report::kNone)
      : shape_(shape),
        data_(backend, shape.rows * shape.columns * element_bytes(shape.dtype)),
        candidates_(backend, report == Report::kTensor ? kAmaxCandidates : 0),
        lines_(backend, report == Report::kLines ? shape.rows + shape.columns : 0) {}

  void* data() const { return data_.data(); }
  AmaxReport report() const { return {.candidates = candidates_.data(), .lines = lines_.data()}; }

  Values read() const {
    return {shape_.rows, shape_.columns, reference::unpack(data_.read(), shape_.dtype)};
  }

  // The amaxes must be exactly those of the values as they were stored.
  void check(const char* name, const Approximation& expected) const {
    CAPTURE(name);
    const Values stored = read();
    CHECK(difference(stored.elements, expected.values, expected.bounds) == "");
    if (candidates_.size() > 0) {
      CHECK(difference(Floats{reference::amax(candidates_.read())},
                       Floats{reference::amax(stored.elements)}) == "");
    }
    if (lines_.size() > 0) {
      Floats amaxes = reference::tile_amaxes(stored, {1, 0});
      const Floats of_columns = reference::tile_amaxes(stored.transposed(), {1, 0});
      amaxes.insert(amaxes.end(), of_columns.begin(), of_columns.end());
      CHECK(difference(lines_.read(), amaxes) == "");
    }
  }

 private:
  Matrix shape_;
  Buffer<uint8_t> data_;
  Buffer<float> candidates_;
  Buffer<float> lines_;
};

void check_sum_of_shares(const char* name, const Buffer<float>& shares,
                         const Approximation& expected) {
  CAPTURE(name);
  std::vector<double> sums(expected.values.size());
  size_t index = 0;
  for (const float share : shares.read()) {
    sums[index++ % sums.size()] += share;
  }
  CHECK(difference(Floats(sums.begin(), sums.end()), expected.values, expected.bounds) == "");
}

void check_norm(const reference::Norm& norm, Report report, Dtype parameter_dtype) {
  const Values grad = random_values(norm.x.rows, norm.x.columns, norm.dtype, 1);
  const Approximation expected_y = norm.forward();
  const reference::NormGradients expected = norm.backward(grad);
  for (const Backend& backend : backends()) {
    CAPTURE(backend.name, norm.x.rows, norm.x.columns, norm.dtype, norm.centered, report);
    const Stored x(backend, norm.x, norm.dtype);
    const Buffer<uint8_t> weight(backend, reference::pack(norm.weight, parameter_dtype));
    const Buffer<uint8_t> bias(backend, reference::pack(norm.bias, parameter_dtype));
    const Buffer<RowStatistics> statistics(backend, norm.x.rows);
    const Output y(backend, x.matrix, report);
    const Affine affine{
        {weight.data(), parameter_dtype}, {bias.data(), parameter_dtype}, norm.normalized_dtype};
    backend.kernels->norm({.x = x.matrix,
                           .affine = affine,
                           .epsilon = norm.epsilon,
                           .centered = norm.centered,
                           .y = y.data(),
                           .statistics = statistics.data(),
                           .report = y.report()});
    y.check("y", expected_y);

    const int64_t shares = backend.kernels->norm_shares(x.matrix) * norm.x.columns;
    const Stored grad_y(backend, grad, norm.dtype);
    const Output grad_x(backend, x.matrix);
    const Buffer<float> grad_weight(backend, norm.weight.empty() ? 0 : shares);
    const Buffer<float> grad_bias(backend, norm.bias.empty() ? 0 : shares);
    backend.kernels->norm_backward({.x = x.matrix,
                                    .grad_y = grad_y.matrix.data,
                                    .weight = {weight.data(), parameter_dtype},
                                    .centered = norm.centered,
                                    .statistics = statistics.data(),
                                    .grad_x = grad_x.data(),
                                    .grad_weight_shares = grad_weight.data(),
                                    .grad_bias_shares = grad_bias.data()});
    grad_x.check("grad_x", expected.x);
    if (!norm.weight.empty()) {
      check_sum_of_shares("grad_weight", grad_weight, expected.weight);
    }
    if (!norm.bias.empty()) {
      check_sum_of_shares("grad_bias", grad_bias, expected.bias);
    }
  }
}

// With a weight and a bias that are exact in `dtype`.
reference::Norm random_norm(Extent shape, Dtype dtype, bool centered) {
  return {.x = random_values(shape.lines, shape.depth, dtype),
          .weight = random_values(1, shape.depth, dtype, 2).elements,
          .bias = random_values(1, shape.depth, dtype, 3).elements,
          .centered = centered,
          .dtype = dtype};
}

// A norm's inputs and statistics in a backend's memory.
struct NormRun {
  NormRun(const Backend& backend, const reference::Norm& given)
      : norm(given),
        x(backend, norm.x, norm.dtype),
        weight(backend, reference::pack(norm.weight, norm.dtype)),
        bias(backend, reference::pack(norm.bias, norm.dtype)),
        statistics(backend, norm.x.rows) {}

  NormJob job(void* y) const {
    return {
        .x = x.matrix,
        .affine = {{weight.data(), norm.dtype}, {bias.data(), norm.dtype}, norm.normalized_dtype},
        .epsilon = norm.epsilon,
        .centered = norm.centered,
        .y = y,
        .statistics = statistics.data()};
  }

  reference::Norm norm;
  Stored x;
  Buffer<uint8_t> weight;
  Buffer<uint8_t> bias;
  Buffer<RowStatistics> statistics;
};

}  // namespace

TEST_CASE("norms match their definition on ragged shapes", "[producers][short]") {
  // One thread, part of a warp, several teams of one warp and of three, one team, the widest row.
  size_t turn = 0;
  for (const Extent shape :
       {Extent{1, 8}, {19, 72}, {7, 520}, {3, 2056}, {3, 4104}, {2, kWidestNorm}}) {
    for (const Dtype dtype : kDtypes) {
      for (const bool centered : {false, true}) {
        check_norm(random_norm(shape, dtype, centered), kReports[turn++ % kReports.size()], dtype);
      }
    }
    ++turn;
  }
}

TEST_CASE("a norm adds a residual, and its gradient", "[producers][short]") {
  for (const Dtype dtype : kDtypes) {
    const reference::Norm norm = random_norm({11, 520}, dtype, false);
    const Values other = random_values(11, 520, dtype, 4);
    const Values grad = random_values(11, 520, dtype, 5);
    const auto plus_other = [&](Approximation sum) {
      for (size_t i = 0; i < sum.values.size(); ++i) {
        sum.values[i] += other.elements[i];
        sum.bounds[i] += 2 * rounding_error(dtype) * std::abs(sum.values[i]);
      }
      return sum;
    };
    for (const Backend& backend : backends()) {
      CAPTURE(backend.name, dtype);
      const NormRun run(backend, norm);
      const Stored residual(backend, other, dtype);
      const Output y(backend, run.x.matrix);
      NormJob job = run.job(y.data());
      job.residual = residual.matrix.data;
      backend.kernels->norm(job);
      y.check("y", plus_other(norm.forward()));

      const Stored grad_y(backend, grad, dtype);
      backend.kernels->norm_backward({.x = job.x,
                                      .grad_y = grad_y.matrix.data,
                                      .weight = job.affine.weight,
                                      .statistics = job.statistics,
                                      .grad_x = y.data(),
                                      .grad_residual = job.residual});
      y.check("grad_x", plus_other(norm.backward(grad).x));
    }
  }
}

TEST_CASE("a cast with a norm's statistics is the cast of its output", "[producers][short]") {
  size_t turn = 0;
  for (const Tile tile : kTiles) {
    const Dtype dtype = kDtypes[turn++ % kDtypes.size()];
    reference::Norm norm = random_norm({133, 136}, dtype, turn % 2 == 0);
    norm.normalized_dtype = dtype;
    const Scaling scaling{.tile = tile, .rounding = Rounding::kE8M0};
    for (const Backend& backend : backends()) {
      CAPTURE(backend.name, dtype, tile.rows, tile.columns);
      const NormRun run(backend, norm);
      const Output y(backend, run.x.matrix);
      backend.kernels->norm(run.job(y.data()));
      const Values values = y.read();
      const auto expected = reference::quantize(values, scaling);

      const Output measured(backend, run.x.matrix,
                            tile.is_tensor() ? Report::kTensor : Report::kLines);
      NormJob job = run.job(nullptr);
      job.report = measured.report();
      backend.kernels->norm(job);
      const Buffer<uint8_t> data(backend, std::ssize(expected.data));
      const Buffer<uint8_t> scale(backend, std::ssize(expected.scale));
      const float* amax = tile.is_tensor() ? job.report.candidates : job.report.lines;
      backend.kernels->quantize({.x = job.x,
                                 .rows = {.scaling = scaling,
                                          .amax = tile.spans_axis() ? amax : nullptr,
                                          .candidates = kAmaxCandidates,
                                          .data = data.data(),
                                          .scale = scale.data()},
                                 .statistics = job.statistics,
                                 .affine = job.affine});
      CHECK(difference(data.read(), expected.data) == "");
      CHECK(difference(scale.read(), expected.scale) == "");
    }
  }
}

TEST_CASE("norms cover more rows than the grid has teams", "[producers]") {
  check_norm(random_norm({16411, 8}, Dtype::kBFloat16, true), Report::kLines, Dtype::kBFloat16);
  check_norm(random_norm({4101, 264}, Dtype::kFloat32, false), Report::kTensor, Dtype::kFloat32);
}

TEST_CASE("a norm's weight and bias may be absent, or of another dtype", "[producers][short]") {
  for (const bool has_weight : {false, true}) {
    for (const bool has_bias : {false, true}) {
      reference::Norm norm = random_norm({5, 40}, Dtype::kBFloat16, true);
      norm.weight.resize(has_weight ? 40 : 0);
      norm.bias.resize(has_bias ? 40 : 0);
      check_norm(norm, Report::kTensor, Dtype::kFloat32);
    }
  }
}

TEST_CASE("Llama's norm rounds before it applies the weight", "[producers]") {
  for (const Dtype normalized_dtype : {Dtype::kBFloat16, Dtype::kFloat16}) {
    for (const Dtype dtype : {Dtype::kFloat32, normalized_dtype}) {
      reference::Norm norm = random_norm({9, 136}, dtype, false);
      norm.bias.clear();
      norm.normalized_dtype = normalized_dtype;
      check_norm(norm, Report::kLines, dtype);
    }
  }
}

TEST_CASE("a norm survives a large mean, zeros, infinity and NaN", "[producers]") {
  for (const bool centered : {false, true}) {
    reference::Norm norm = random_norm({6, 264}, Dtype::kFloat32, centered);
    for (int64_t column = 0; column < norm.x.columns; ++column) {
      norm.x.at(0, column) += 4096;
      norm.x.at(1, column) = 0;
    }
    check_norm(norm, Report::kLines, Dtype::kFloat32);
    for (const float special : {NAN, -HUGE_VALF}) {
      CAPTURE(special);
      norm.x.at(4, 260) = special;
      check_norm(norm, Report::kTensor, Dtype::kFloat32);
      check_norm(norm, Report::kLines, Dtype::kFloat32);
    }
  }
}

}  // namespace torchfp8::test
