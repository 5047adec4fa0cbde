// The rotary embedding and its heads' norms against their definitions, evaluated in doubles.
#include <catch2/catch_test_macros.hpp>
#include <cmath>

#include "support/inputs.h"

namespace torchfp8::test {
namespace {

constexpr float kEpsilon = 1e-3F;
using Doubles = std::vector<double>;

struct Case {
  int64_t sequences = 2;
  int64_t length = 3;
  int head_dim = 32;
  int rotary_dim = 32;
  std::array<int, kRopeParts> heads{5, 2, 1};
  bool has_norms = false;
  bool shares_tables = false;
  Dtype dtype = Dtype::kBFloat16;
  Dtype table_dtype = Dtype::kFloat32;

  int all_heads() const { return heads[kQuery] + heads[kKey] + heads[kValue]; }
  int part_of(int head) const {
    return (head >= heads[kQuery] ? 1 : 0) + (head >= heads[kQuery] + heads[kKey] ? 1 : 0);
  }
  // A row for each head of each token.
  Values sample(int seed) const {
    return random_values(sequences * length * all_heads(), head_dim, dtype, seed);
  }
};

struct Problem {
  explicit Problem(const Case& given)
      : of(given),
        x(of.sample(1)),
        grad(of.sample(2)),
        cos(random_values((of.shares_tables ? 1 : of.sequences) * of.length, of.rotary_dim,
                          of.table_dtype, 3)),
        sin(random_values(cos.rows, of.rotary_dim, of.table_dtype, 4)),
        weights(random_values(2, of.head_dim, of.dtype, 5)) {}

  // The rotation's matrix, for the token of `row`.
  double rotation(int64_t row, int i, int j) const {
    const int64_t token = row / of.all_heads() % cos.rows;
    const int half = of.rotary_dim / 2;
    if (i >= of.rotary_dim || of.part_of(static_cast<int>(row % of.all_heads())) == kValue) {
      return i == j ? 1 : 0;
    }
    if (i == j) {
      return cos.at(token, i);
    }
    return j == (i + half) % of.rotary_dim ? sin.at(token, i) * (i < half ? -1.0 : 1.0) : 0;
  }

  Doubles rotated(int64_t row, const Doubles& head, bool transposes) const {
    Doubles result(of.head_dim);
    for (int i = 0; i < of.head_dim; ++i) {
      for (const int j : {i, i < of.rotary_dim ? (i + (of.rotary_dim / 2)) % of.rotary_dim : -1}) {
        result[i] += j < 0 ? 0 : (transposes ? rotation(row, j, i) : rotation(row, i, j)) * head[j];
      }
    }
    return result;
  }

  // One row of the result. Backward also adds to `grad_weights`, and to their terms' `sizes`.
  Doubles expected(int64_t row, bool is_backward, Doubles& grad_weights, Doubles& sizes) const {
    const int part = of.part_of(static_cast<int>(row % of.all_heads()));
    const bool normalizes = of.has_norms && part != kValue;
    const auto first = row * of.head_dim;
    Doubles head(x.elements.begin() + first, x.elements.begin() + first + of.head_dim);
    double squares = 0;
    for (const double value : head) {
      squares += value * value;
    }
    const double factor = normalizes ? 1 / std::sqrt((squares / of.head_dim) + kEpsilon) : 1;
    if (!is_backward) {
      for (int i = 0; normalizes && i < of.head_dim; ++i) {
        head[i] *= factor * weights.at(part, i);
      }
      return rotated(row, head, false);
    }
    Doubles result = rotated(
        row, {grad.elements.begin() + first, grad.elements.begin() + first + of.head_dim}, true);
    double slope = 0;
    for (int i = 0; normalizes && i < of.head_dim; ++i) {
      grad_weights[(part * of.head_dim) + i] += result[i] * head[i] * factor;
      sizes[(part * of.head_dim) + i] += std::abs(result[i] * head[i] * factor);
      result[i] *= weights.at(part, i);
      slope += result[i] * head[i] * factor / of.head_dim;
    }
    for (int i = 0; normalizes && i < of.head_dim; ++i) {
      result[i] = (result[i] - (head[i] * factor * slope)) * factor;
    }
    return result;
  }

  Case of;
  Values x;
  Values grad;
  Values cos;
  Values sin;
  Values weights;
};

// The parts lie side by side in each token's row.
template <class Pointer>
Heads<Pointer> heads_in(uint8_t* data, const Case& of, int first_head) {
  const int64_t row = int64_t{of.all_heads()} * of.head_dim;
  return {data + (int64_t{first_head} * of.head_dim * element_bytes(of.dtype)), of.length * row,
          row, of.head_dim};
}

// The result, and the sums of the weights' shares.
std::pair<Floats, Floats> run(const Backend& backend, const Problem& problem, bool is_backward) {
  const Case& of = problem.of;
  const auto upload = [&](const Values& values, Dtype dtype) {
    return Buffer<uint8_t>(backend, reference::pack(values.elements, dtype));
  };
  const auto x = upload(problem.x, of.dtype);
  const auto grad = upload(problem.grad, of.dtype);
  const auto weights = upload(problem.weights, of.dtype);
  const auto cos = upload(problem.cos, of.table_dtype);
  const auto sin = upload(problem.sin, of.table_dtype);
  const Buffer<uint8_t> result(backend, x.size());
  RopeJob job{.dtype = of.dtype,
              .sequences = of.sequences,
              .length = of.length,
              .head_dim = of.head_dim,
              .rotary_dim = of.rotary_dim,
              .cos = {cos.data(), of.table_dtype},
              .sin = {sin.data(), of.table_dtype},
              .table_sequence_stride = of.shares_tables ? 0 : of.length * of.rotary_dim,
              .epsilon = kEpsilon,
              .is_backward = is_backward};
  for (int name = 0, first = 0; name < kRopeParts; first += of.heads[name++]) {
    job.parts[name] = {.heads = of.heads[name],
                       .source = heads_in<const void*>((is_backward ? grad : x).data(), of, first),
                       .target = heads_in<void*>(result.data(), of, first),
                       .norm_input = heads_in<const void*>(x.data(), of, first)};
    if (of.has_norms && name != kValue) {
      job.parts[name].norm_weight = {weights.data() + (name * weights.size() / 2), of.dtype};
    }
  }
  const bool has_shares = of.has_norms && is_backward;
  Floats sums(size_t{2} * of.head_dim);
  const Buffer<float> shares(backend,
                             has_shares ? backend.kernels->rope_shares(job) * std::ssize(sums) : 0);
  job.grad_weight_shares = shares.data();
  backend.kernels->rope(job);
  size_t index = 0;
  for (const float share : shares.read()) {
    sums[index++ % sums.size()] += share;
  }
  return {reference::unpack(result.read(), of.dtype), sums};
}

void check(const Case& of) {
  const Problem problem(of);
  for (const bool is_backward : {false, true}) {
    Doubles grad_weights(size_t{2} * of.head_dim);
    Doubles sizes = grad_weights;
    Floats expected;
    Floats bounds;
    for (int64_t row = 0; row < problem.x.rows; ++row) {
      const Doubles head = problem.expected(row, is_backward, grad_weights, sizes);
      const float largest = reference::amax({head.begin(), head.end()});
      for (const double value : head) {
        expected.push_back(static_cast<float>(value));
        // Terms may cancel, and fp16 has subnormals.
        bounds.push_back((rounding_error(of.dtype) * std::abs(expected.back())) +
                         (1e-5F * largest) + (of.dtype == Dtype::kFloat16 ? 0x1p-24F : 0));
      }
    }
    Floats sum_bounds;
    for (const double size : sizes) {
      sum_bounds.push_back(static_cast<float>(1e-4 * size));
    }
    for (const Backend& backend : backends()) {
      CAPTURE(backend.name, is_backward, of.head_dim, of.rotary_dim, of.has_norms, of.dtype);
      const auto [actual, sums] = run(backend, problem, is_backward);
      CHECK(difference(actual, expected, bounds) == "");
      CHECK(difference(sums, {grad_weights.begin(), grad_weights.end()}, sum_bounds) == "");
    }
  }
}

}  // namespace

TEST_CASE("the rotary embedding matches its definition", "[rope][short]") {
  // One lane, a team with idle lanes, a part that does not rotate, and a whole warp.
  size_t turn = 0;
  for (const auto& [head_dim, rotary_dim] :
       {std::pair{16, 16}, {96, 96}, {128, 48}, {kWidestHead, 256}}) {
    for (const bool has_norms : {false, true}) {
      ++turn;
      check({.head_dim = head_dim,
             .rotary_dim = rotary_dim,
             .has_norms = has_norms,
             .shares_tables = turn % 3 == 0,
             .dtype = turn % 4 < 2 ? Dtype::kBFloat16 : Dtype::kFloat32,
             .table_dtype = turn % 3 == 1 ? Dtype::kBFloat16 : Dtype::kFloat32});
    }
  }
  check({.has_norms = true, .dtype = Dtype::kFloat16});
}

TEST_CASE("the rotary embedding covers more tokens than the grid has teams", "[rope]") {
  check({.sequences = 3, .length = 685, .head_dim = 272, .heads = {1, 1, 0}, .has_norms = true});
}

}  // namespace torchfp8::test
