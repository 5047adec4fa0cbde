// The activation's kernels: their values against the definitions in doubles, and their casts, byte
// for byte, against the reference's casts of those values.
#include <catch2/catch_test_macros.hpp>
#include <cmath>

#include "core/recipe.h"
#include "support/inputs.h"
#include "support/producer_reference.h"

namespace torchfp8::test {
namespace {

using reference::Approximation;

constexpr std::array kActivations{Activation::kSilu, Activation::kGelu, Activation::kGeluTanh,
                                  Activation::kSquaredRelu};
enum class Layout : uint8_t { kGated, kPlain, kPacked };

struct Case {
  Values gate;
  Dtype dtype = Dtype::kBFloat16;
  Activation activation = Activation::kSilu;
  Layout layout = Layout::kGated;
  std::optional<Scaling> scaling;  // Of every result, in both orientations.
  bool saves_fp8 = true;
  std::optional<float> known;
};

// Columns `first` on of `x`, with zeros past its last.
Values columns_of(const Values& x, int64_t first, int64_t count) {
  Values part{.rows = x.rows, .columns = count};
  for (int64_t i = 0; i < x.rows; ++i) {
    for (int64_t j = 0; j < count && first + j < x.columns; ++j) {
      part.at(i, j) = x.at(i, first + j);
    }
  }
  return part;
}

// In rows of whole vectors.
struct Input : Stored {
  Input(const Backend& backend, const Values& x, Dtype dtype)
      : Stored(backend, columns_of(x, 0, round_up(x.columns, kActivationRowMultiple)), dtype) {
    matrix.columns = x.columns;
  }
};

struct Cast {
  Cast(const Backend& backend, const Scaling& given, int64_t lines, int64_t depth)
      : scaling(given),
        data(backend, padded(lines) * padded(depth)),
        scale(backend, scale_count(given, lines, depth) * (given.is_mx() ? 1 : 4)) {}

  Orientation orientation(const float* amax = nullptr) const {
    return {.scaling = scaling,
            .amax = amax,
            .candidates = kAmaxCandidates,
            .data = data.data(),
            .scale = scale.data()};
  }

  void check(const reference::Fp8Matrix& expected) const {
    CHECK(difference(data.read(), expected.data) == "");
    CHECK(difference(scale.read(), expected.scale) == "");
  }

  Scaling scaling;
  Buffer<uint8_t> data;
  Buffer<uint8_t> scale;
};

// One result in every form.
class Result {
 public:
  Result(const Backend& backend, const Case& given, int halves = 1)
      : case_(given),
        height_(given.gate.rows),
        width_(halves * given.gate.columns),
        values_(backend, height_ * width_ * element_bytes(given.dtype)),
        rows_(backend, given.scaling.value_or(Scaling{}), height_, width_),
        columns_(backend, rows_.scaling, width_, height_),
        amaxes_(backend, rows_.scaling.tile.is_tensor() ? kAmaxCandidates : height_ + width_),
        block_amax_(backend, ceil_div(height_, kBlock) * ceil_div(width_, kBlock)),
        known_(backend, given.known ? Floats{*given.known} : Floats{}) {}

  ActivationOutput output(int64_t first_column = 0) const {
    ActivationOutput output{
        .width = width_, .first_column = first_column, .values = values_.data()};
    if (case_.scaling) {
      const Tile tile = case_.scaling->tile;
      float* amaxes = tile.spans_axis() ? amaxes_.data() : nullptr;
      output.rows = rows_.orientation(amaxes);
      output.columns = columns_.orientation(tile.is_row() ? amaxes + height_ : amaxes);
      output.block_amax = block_amax_.data();
      (tile.is_row() ? output.report.lines : output.report.candidates) = amaxes;
      output.known = known_.data();
    }
    return output;
  }

  void check(const char* name, const Approximation& expected, int64_t first_column = 0) const {
    CAPTURE(name);
    const Values all{height_, width_, reference::unpack(values_.read(), case_.dtype)};
    CHECK(difference(columns_of(all, first_column, case_.gate.columns).elements, expected.values,
                     expected.bounds) == "");
    if (case_.scaling) {
      const auto cast = [&](const Values& x) {
        return case_.known > 0.0F ? reference::quantize(x, *case_.scaling, {*case_.known})
                                  : reference::quantize(x, *case_.scaling);
      };
      rows_.check(cast(all));
      columns_.check(cast(all.transposed()));
      CHECK(difference(block_amax_.read(), reference::tile_amaxes(all, {kBlock, kBlock})) == "");
    }
  }

 private:
  const Case& case_;
  int64_t height_;
  int64_t width_;
  Buffer<uint8_t> values_;
  Cast rows_;
  Cast columns_;
  Buffer<float> amaxes_;
  Buffer<float> block_amax_;
  Buffer<float> known_;
};

void run(const Backend& backend, const ActivationJob& job) {
  if (job.outputs[kHidden].is_measured()) {
    backend.kernels->measure_activation(job);
  }
  backend.kernels->activate(job);
}

Values as_saved(const Values& x) {
  Values saved = columns_of(reference::quantize(x, kSavedScaling).dequantized(), 0, x.columns);
  saved.rows = x.rows;
  saved.elements.resize(x.elements.size());
  return saved;
}

void check_activation(const Case& given) {
  const auto [rows, columns] = Extent{given.gate.rows, given.gate.columns};
  const bool has_up = given.layout != Layout::kPlain;
  const bool is_packed = given.layout == Layout::kPacked;
  const Values ups = has_up ? random_values(rows, columns, given.dtype, 1)
                            : Values{rows, columns, Floats(rows * columns, 1)};
  const Values grads = random_values(rows, columns, given.dtype, 2);
  const reference::Activated exact{given.activation, given.gate, ups, given.dtype};
  const reference::Activated later =
      given.saves_fp8
          ? reference::Activated{given.activation, as_saved(given.gate), as_saved(ups), given.dtype}
          : exact;
  const auto [expected_gate, expected_up] = later.backward(grads);
  for (const Backend& backend : backends()) {
    CAPTURE(backend.name, rows, columns, given.dtype, given.activation, given.layout,
            given.saves_fp8, given.scaling ? to_text(*given.scaling) : "");
    const Input gate(backend, given.gate, given.dtype);
    const Input up(backend, ups, given.dtype);
    const Cast saved[] = {{backend, kSavedScaling, rows, columns},
                          {backend, kSavedScaling, rows, columns}};
    const Result hidden(backend, given);
    ActivationJob job{.activation = given.activation,
                      .gate = {gate.matrix},
                      .up = {like(up.matrix, has_up ? up.matrix.data : nullptr)},
                      .outputs = {{}, {}, hidden.output()}};
    const int saves = given.saves_fp8 ? 1 + int{has_up} : 0;
    for (int i = 0; i < saves; ++i) {
      job.outputs[i] = {.width = columns, .rows = saved[i].orientation()};
    }
    run(backend, job);
    hidden.check("hidden", exact.forward());
    for (int i = 0; i < saves; ++i) {
      saved[i].check(reference::quantize(i == 0 ? given.gate : ups, kSavedScaling));
      ActivationInput& input = i == 0 ? job.gate : job.up;
      input = {like(gate.matrix, saved[i].data.data()),
               reinterpret_cast<const float*>(saved[i].scale.data())};
    }

    const Input grad(backend, grads, given.dtype);
    const Result grad_gate(backend, given, is_packed ? 2 : 1);
    const Result grad_up(backend, given);
    const Result again(backend, given);
    const Result& second = is_packed ? grad_gate : grad_up;
    job.grad = grad.matrix;
    job.outputs[kOfGate] = grad_gate.output();
    job.outputs[kOfUp] = has_up ? second.output(is_packed ? columns : 0) : ActivationOutput{};
    job.outputs[kHidden] = again.output();
    run(backend, job);
    grad_gate.check("grad_gate", expected_gate);
    if (has_up) {
      second.check("grad_up", expected_up, is_packed ? columns : 0);
    }
    again.check("hidden again", later.forward());
  }
}

}  // namespace

TEST_CASE("activations match their definitions on ragged shapes", "[activation][short]") {
  size_t turn = 0;
  for (const auto [rows, columns] : {Extent{1, 1}, {5, 13}, {11, 264}}) {
    for (const Dtype dtype : kDtypes) {
      for (const Activation activation : kActivations) {
        check_activation({.gate = random_values(rows, columns, dtype),
                          .dtype = dtype,
                          .activation = activation,
                          .layout = static_cast<Layout>((turn + (turn / 3)) % 3),
                          .saves_fp8 = turn % 2 == 0});
        ++turn;
      }
    }
  }
}

TEST_CASE("each result is cast as quantize would cast it", "[activation][short]") {
  size_t turn = 0;
  for (const Tile tile : kTiles) {
    for (const Layout layout : {Layout::kGated, Layout::kPlain, Layout::kPacked}) {
      const Dtype dtype = kDtypes[(turn + (turn / 3)) % 3];
      check_activation({.gate = random_values(131, layout == Layout::kPacked ? 128 : 150, dtype),
                        .dtype = dtype,
                        .layout = layout,
                        .scaling = Scaling{kFormats[turn % 2], tile,
                                           tile.columns == 32 ? Rounding::kE8M0 : Rounding::kNone},
                        .saves_fp8 = turn % 4 != 1});
      ++turn;
    }
  }
}

TEST_CASE("backward is the same with and without room for all its results", "[activation][short]") {
  // The harness has two GPUs by turns, and in fp32 only one has that room.
  for (const bool saves_fp8 : {true, true, false, false}) {
    check_activation({.gate = random_values(21, 130, Dtype::kFloat32),
                      .dtype = Dtype::kFloat32,
                      .scaling = Scaling{.tile = {.rows = 1, .columns = kBlock}},
                      .saves_fp8 = saves_fp8});
  }
}

TEST_CASE("every activation is measured as it is cast", "[activation][short]") {
  for (const Activation activation : kActivations) {
    for (const Dtype dtype : {Dtype::kBFloat16, Dtype::kFloat16}) {
      check_activation({.gate = random_values(13, 268, dtype),
                        .dtype = dtype,
                        .activation = activation,
                        .scaling = Scaling{.tile = {.rows = 1, .columns = 0}},
                        .saves_fp8 = dtype == Dtype::kBFloat16});
    }
  }
}

TEST_CASE("a known amax takes the place of the measured one, unless it is 0", "[activation]") {
  for (const float known : {0.0F, 3.0F}) {
    check_activation(
        {.gate = random_values(9, 40, Dtype::kBFloat16), .scaling = Scaling{}, .known = known});
  }
}

TEST_CASE("measuring covers more rows than the grid has warps", "[activation]") {
  // With the second, some warps have a row more than they prefetch at the start.
  for (const int64_t rows : {8201, 16391}) {
    check_activation({.gate = random_values(rows, 8, Dtype::kBFloat16),
                      .scaling = Scaling{.tile = {.rows = 1, .columns = 0}}});
  }
}

TEST_CASE("activations are right for gates of any size, infinity and NaN", "[activation]") {
  Values gates{.rows = 8, .columns = 128};
  for (size_t i = 0; i < gates.elements.size(); ++i) {
    const float place = (static_cast<float>(i) - 512) / 512;
    gates.elements[i] = 128 * place * std::abs(place);
  }
  gates.at(0, 0) = -1e30F;
  gates.at(0, 1) = 1e30F;
  gates.at(0, 2) = 1e-30F;
  Values with_nan = random_values(4, 32, Dtype::kBFloat16);
  with_nan.at(2, 17) = -NAN;
  check_activation({.gate = with_nan, .activation = Activation::kSquaredRelu, .saves_fp8 = false});
  for (const Activation activation :
       {Activation::kSilu, Activation::kGelu, Activation::kGeluTanh}) {
    check_activation({gates, Dtype::kFloat32, activation, Layout::kGated, {}, false});
    for (const float special : {NAN, HUGE_VALF, -HUGE_VALF}) {
      CAPTURE(special);
      Values spoiled = random_values(4, 32, Dtype::kBFloat16);
      spoiled.at(2, 17) = special;
      check_activation({.gate = spoiled, .activation = activation, .saves_fp8 = false});
      check_activation({.gate = spoiled, .activation = activation, .saves_fp8 = true});
    }
  }
}

}  // namespace torchfp8::test
