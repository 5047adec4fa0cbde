// Delayed scaling's state changes, by the rules in core/history.h.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cfloat>
#include <cmath>

#include "support/inputs.h"

namespace torchfp8::test {
namespace {

struct Options {
  bool may_advance = true;
  bool most_recent = false;
  float headroom = 1;
};

class State {
 public:
  State(const Backend& backend, const Floats& initial_history, float count = 0)
      : backend_(backend),
        history_(backend, initial_history),
        seen_(backend, Floats{count}),
        pending_(backend, Floats{0, 0, 0, count}),
        step_(backend, Floats{0, 0, 0, count}) {}

  // Returns the amaxes to scale by.
  Floats advance(const Options& options = {}) const {
    backend_.kernels->advance_history({.layers = {layer()},
                                       .count = 1,
                                       .may_advance = options.may_advance,
                                       .most_recent = options.most_recent,
                                       .headroom = options.headroom});
    Floats step = step_.read();
    step.pop_back();
    return step;
  }

  void record(const Floats& input, const Floats& weight, const Floats& grad) const {
    const Buffer<float> a(backend_, input);
    const Buffer<float> b(backend_, weight);
    const Buffer<float> c(backend_, grad);
    backend_.kernels->record_amax({.layers = {record_of(a, b, c)}, .count = 1});
  }

  Advance layer() const {
    return {history_.data(), history_.size() / kOperands, seen_.data(), pending_.data(),
            step_.data()};
  }

  Record record_of(const Buffer<float>& a, const Buffer<float>& b, const Buffer<float>& c) const {
    return {pending_.data(),
            step_.data(),
            {{a.data(), a.size()}, {b.data(), b.size()}, {c.data(), c.size()}}};
  }

  Floats history() const { return history_.read(); }

 private:
  Backend backend_;
  Buffer<float> history_;
  Buffer<float> seen_;
  Buffer<float> pending_;
  Buffer<float> step_;
};

}  // namespace

TEST_CASE("a record enters the history once, and the oldest leaves", "[history][short]") {
  for (const Backend& backend : backends()) {
    CAPTURE(backend.name);
    const State state(backend, Floats(6));
    CHECK(state.advance() == Floats{0, 0, 0});
    state.record({8}, {2}, {3});
    CHECK(state.advance({.may_advance = false}) == Floats{0, 0, 0});
    CHECK(state.advance() == Floats{8, 2, 3});
    CHECK(state.advance() == Floats{8, 2, 3});
    CHECK(state.history() == Floats{8, 2, 3, 0, 0, 0});
    state.record({4}, {5}, {1});
    CHECK(state.advance() == Floats{8, 5, 3});
    CHECK(state.advance({.most_recent = true, .headroom = 2}) == Floats{8, 10, 2});
    state.record({1}, {1}, {1});
    CHECK(state.advance() == Floats{4, 5, 1});
  }
}

TEST_CASE("the records of one step merge, from any number of candidates", "[history][short]") {
  Floats many(5000, 1);
  many.back() = 7;
  for (const Backend& backend : backends()) {
    CAPTURE(backend.name);
    const State state(backend, Floats(6));
    state.record(many, {5}, {});
    state.record({2}, {6, 1}, {3});
    state.advance();
    CHECK(state.history() == Floats{7, 6, 3, 0, 0, 0});
  }
}

TEST_CASE("one job serves several layers, or one twice, and merges the first", "[history][short]") {
  for (const Backend& backend : backends()) {
    CAPTURE(backend.name);
    const State first(backend, Floats(6));
    const State second(backend, Floats(3));
    const Buffer<float> one(backend, Floats{1});
    const Buffer<float> two(backend, Floats{2});
    const Buffer<float> nine(backend, Floats{9});
    const Buffer<float> merged(backend, Floats(kStepSize, -1));
    const auto advance = [&](int sharing) {
      backend.kernels->advance_history({{first.layer(), second.layer(), first.layer()},
                                        3,
                                        sharing,
                                        merged.data(),
                                        true,
                                        false,
                                        1});
      return merged.read();
    };
    backend.kernels->record_amax({{first.record_of(one, one, two), second.record_of(nine, one, one),
                                   first.record_of(one, two, one)},
                                  3});
    CHECK(advance(1) == Floats{1, 2, 2, 0});
    CHECK(advance(2) == Floats{9, 2, 2, 0});
    CHECK(first.history() == Floats{1, 2, 2, 0, 0, 0});
    CHECK(second.history() == Floats{9, 1, 1});
  }
}

TEST_CASE("infinity, NaN and zero leave an operand's history alone", "[history]") {
  for (const Backend& backend : backends()) {
    CAPTURE(backend.name);
    const Floats history{1, 2, FLT_MAX, 4, 5, 6};
    const State state(backend, history);
    state.record({9, HUGE_VALF}, {NAN, 9}, {0});
    CHECK(state.advance({.headroom = 4}) == Floats{16, 20, FLT_MAX});
    CHECK(state.history() == history);
  }
}

TEST_CASE("histories of any length shift by one slot", "[history][short]") {
  for (const int64_t length : {1, 1023, 1024, 1025, 2500}) {
    Floats history;
    for (int64_t i = 0; i < length * kOperands; ++i) {
      history.push_back(static_cast<float>(i + 1));
    }
    Floats expected{0.5F, 0.25F, 0.125F};
    expected.insert(expected.end(), history.begin(), history.end() - kOperands);
    for (const Backend& backend : backends()) {
      CAPTURE(backend.name, length);
      const State state(backend, history);
      state.record({0.5F}, {0.25F}, {0.125F});
      CHECK(state.advance() == Floats(expected.end() - kOperands, expected.end()));
      CHECK(difference(state.history(), expected) == "");
    }
  }
}

TEST_CASE("the history advances when the count of records wraps", "[history]") {
  for (const Backend& backend : backends()) {
    CAPTURE(backend.name);
    const State state(backend, Floats(3), 0x1p22F - 1);
    for (const float amax : {3.0F, 2.0F, 1.0F}) {
      state.record({amax}, {amax}, {amax});
      CHECK(state.advance() == Floats(3, amax));
    }
  }
}

}  // namespace torchfp8::test
