#include <catch2/catch_test_macros.hpp>
#include <stdexcept>

#include "core/recipe.h"
#include "support/inputs.h"

namespace torchfp8::test {

TEST_CASE("every scaling survives its text", "[recipe]") {
  for (const Scaling& scaling : all_scalings()) {
    CHECK(parse_scaling(to_text(scaling)) == scaling);
  }
  CHECK(to_text({Format::kE5M2, {1, 32}, Rounding::kE8M0Floor}) == "e5m2/1x32/e8m0_floor");
}

TEST_CASE("a recipe's text lists its three GEMMs", "[recipe]") {
  const Recipe recipe =
      parse_recipe("e4m3/1x0/pow2 e5m2/0x0/none fast;high;e4m3/1x0/none e4m3/1x0/none");
  const Gemm output = recipe.output.value_or(Gemm{});
  CHECK(output.a == Scaling{Format::kE4M3, {1, 0}, Rounding::kPow2});
  CHECK(output.b == Scaling{Format::kE5M2, {0, 0}, Rounding::kNone});
  CHECK(output.fast_accum);
  CHECK_FALSE(recipe.grad_input.has_value());
  CHECK_FALSE(recipe.grad_weight.value_or(output).fast_accum);
}

TEST_CASE("malformed text is refused", "[recipe]") {
  for (const char* text :
       {"", ";;", "rowwise ", "high;high", "high;high;high;", "high;high;e4m3",
        "high;high;e4m3/0x0/none", "e4m3/0x0/none e4m3/0x0/none slow;high;high"}) {
    CAPTURE(text);
    CHECK_THROWS_AS(parse_recipe(text), std::invalid_argument);
  }
  CHECK_THROWS_AS(checked_tile(64, 64), std::invalid_argument);
}

}  // namespace torchfp8::test
