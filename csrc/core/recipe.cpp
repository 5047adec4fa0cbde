#include "core/recipe.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace torchfp8 {
namespace {

constexpr std::array<Tile, 5> kTiles{{{0, 0}, {1, 0}, {1, 32}, {1, 128}, {128, 128}}};

struct Named {
  std::string text;
  Scaling scaling;
};

std::vector<Named> list_scalings() {
  constexpr std::array formats{std::pair{"e4m3", Format::kE4M3}, std::pair{"e5m2", Format::kE5M2}};
  constexpr std::array roundings{
      std::pair{"none", Rounding::kNone}, std::pair{"pow2", Rounding::kPow2},
      std::pair{"e8m0", Rounding::kE8M0}, std::pair{"e8m0_floor", Rounding::kE8M0Floor}};
  std::vector<Named> all;
  for (const Tile tile : kTiles) {
    const std::string shape = std::to_string(tile.rows) + "x" + std::to_string(tile.columns);
    for (const auto& [rounding_name, rounding] : roundings) {
      for (const auto& [format_name, format] : formats) {
        all.push_back(
            {format_name + ("/" + shape + "/") + rounding_name, {format, tile, rounding}});
      }
    }
  }
  for (Named named : std::vector(all)) {
    named.scaling.stochastic = true;
    all.push_back({named.text + "/stochastic", named.scaling});
  }
  return all;
}

const std::vector<Named>& all_scalings() {
  static const std::vector<Named> all = list_scalings();
  return all;
}

// Removes and returns what precedes the first `separator`.
std::string_view take(std::string_view& text, char separator) {
  const std::string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), head.size() + 1));
  return head;
}

std::optional<Gemm> parse_gemm(std::string_view text) {
  if (text == "high") {
    return std::nullopt;
  }
  const Scaling a = parse_scaling(take(text, ' '));
  const Scaling b = parse_scaling(take(text, ' '));
  if (!text.empty() && text != "fast") {
    throw std::invalid_argument("unknown GEMM option '" + std::string(text) +
                                "'. Use 'fast' or leave it out.");
  }
  return Gemm{.a = a, .b = b, .fast_accum = !text.empty()};
}

Recipe with_stochastic_weight(Recipe recipe) {
  if (recipe.output) {
    Scaling& weight = recipe.output->b;
    if (recipe.grad_input && recipe.grad_input->b == weight && weight.tile.rows != 1) {
      recipe.grad_input->b.stochastic = true;
    }
    weight.stochastic = true;
  }
  return recipe;
}

}  // namespace

Tile checked_tile(int64_t rows, int64_t columns) {
  for (const Tile tile : kTiles) {
    if (tile.rows == rows && tile.columns == columns) {
      return tile;
    }
  }
  throw std::invalid_argument("unsupported tile (" + std::to_string(rows) + ", " +
                              std::to_string(columns) +
                              "). Use (0, 0), (1, 0), (1, 32), (1, 128) or (128, 128).");
}

Scaling parse_scaling(std::string_view text) {
  const auto found = std::ranges::find(all_scalings(), text, &Named::text);
  if (found == all_scalings().end()) {
    throw std::invalid_argument(
        "unknown scaling '" + std::string(text) +
        "'. Write format/tile/rounding, such as 'e4m3/1x0/pow2', with format e4m3 or e5m2; tile "
        "0x0, 1x0, 1x32, 1x128 or 128x128; and rounding none, pow2, e8m0 or e8m0_floor.");
  }
  return found->scaling;
}

Recipe parse_recipe(std::string_view text) {
  if (constexpr std::string_view kSuffix = ";stochastic"; text.ends_with(kSuffix)) {
    return with_stochastic_weight(parse_recipe(text.substr(0, text.rfind(';'))));
  }
  for (const auto& [name, preset] : kPresets) {
    if (text == name) {
      return parse_recipe(preset);
    }
  }
  if (std::ranges::count(text, ';') != 2) {
    std::string names;
    for (const auto& preset : kPresets) {
      names.append(preset.first).append(", ");
    }
    throw std::invalid_argument("unknown recipe '" + std::string(text) + "'. Use " + names +
                                "or three GEMMs with ';' between them, as in Recipe.text.");
  }
  return {.output = parse_gemm(take(text, ';')),
          .grad_input = parse_gemm(take(text, ';')),
          .grad_weight = parse_gemm(text)};
}

std::string_view to_text(const Scaling& scaling) {
  return std::ranges::find(all_scalings(), scaling, &Named::scaling)->text;
}

}  // namespace torchfp8
