// Scalings and recipes as the text that operators take, which keeps traced graphs readable.
//
//   scaling  e4m3/1x128/pow2, then "/stochastic" for a weight that is rounded so
//   GEMM     "<scaling of A> <scaling of B>", then " fast" for fast accumulation; or "high"
//   recipe   "<output>;<grad_input>;<grad_weight>", or a preset's name; then ";stochastic" to
//            round forward's weight so, and backward's too where that is its transpose
#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <utility>

#include "core/scaling.h"

namespace torchfp8 {

struct Gemm {
  Scaling a;
  Scaling b;
  bool fast_accum = false;
};

// A GEMM that is absent runs in high precision.
struct Recipe {
  std::optional<Gemm> output;       // input x weight
  std::optional<Gemm> grad_input;   // grad_output x weight^T
  std::optional<Gemm> grad_weight;  // grad_output^T x input^T
};

// Name and text. `delayed` is `tensorwise` with a history, which is the Python layer's to keep.
constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kPresets{{
    {"tensorwise",
     "e4m3/0x0/none e4m3/0x0/none fast;e5m2/0x0/none e4m3/0x0/none;e5m2/0x0/none e4m3/0x0/none"},
    {"rowwise",
     "e4m3/1x0/pow2 e4m3/1x0/pow2 fast;e4m3/1x0/pow2 e4m3/1x0/pow2;e4m3/1x0/pow2 e4m3/1x0/pow2"},
    {"rowwise_with_gw_hp", "e4m3/1x0/pow2 e4m3/1x0/pow2 fast;e4m3/1x0/pow2 e4m3/0x0/pow2;high"},
    {"blockwise",
     "e4m3/1x128/pow2 e4m3/128x128/pow2;e4m3/1x128/pow2 e4m3/128x128/pow2;"
     "e4m3/1x128/pow2 e4m3/1x128/pow2"},
    {"mxfp8",
     "e4m3/1x32/e8m0 e4m3/1x32/e8m0;e4m3/1x32/e8m0 e4m3/1x32/e8m0;e4m3/1x32/e8m0 e4m3/1x32/e8m0"},
}};

// These throw std::invalid_argument.
Tile checked_tile(int64_t rows, int64_t columns);
Scaling parse_scaling(std::string_view text);
Recipe parse_recipe(std::string_view text);

// The text lives as long as the process.
std::string_view to_text(const Scaling& scaling);

}  // namespace torchfp8
