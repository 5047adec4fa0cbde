// Transposing FP8 data against quantizing the transposed values, byte for byte.
#include <catch2/catch_test_macros.hpp>

#include "core/recipe.h"
#include "support/inputs.h"

namespace torchfp8::test {

TEST_CASE("a transposition gives the other orientation's bytes", "[transpose][short]") {
  // One patch, a whole block, and each side past the four blocks that square scales are padded to.
  for (const auto [rows, columns] : {Extent{1, 1}, {128, 128}, {19, 530}, {650, 150}}) {
    const Values x = random_values(rows, columns);
    for (const Scaling scaling : {Scaling{Format::kE5M2, {0, 0}, Rounding::kNone},
                                  Scaling{Format::kE4M3, {128, 128}, Rounding::kNone}}) {
      const reference::Fp8Matrix given = reference::quantize(x, scaling);
      const reference::Fp8Matrix expected = reference::quantize(x.transposed(), scaling);
      for (const Backend& backend : backends()) {
        CAPTURE(backend.name, rows, columns, to_text(scaling));
        const Buffer<uint8_t> given_data(backend, given.data);
        const Buffer<uint8_t> given_scale(backend, given.scale);
        const Buffer<uint8_t> data(backend, std::ssize(expected.data));
        const Buffer<uint8_t> scale(backend, std::ssize(expected.scale));
        backend.kernels->transpose(
            {.x = {given_data.data(), given_scale.data(), scaling, {given.rows, given.depth}},
             .data = data.data(),
             .scale = scale.data()});
        CHECK(difference(data.read(), expected.data) == "");
        CHECK(difference(scale.read(), expected.scale) == "");
      }
    }
  }
}

}  // namespace torchfp8::test
