// Decodes a part of an FP8 matrix, so that the CPU's GEMM never holds a whole operand in fp32.
#pragma once

#include "core/layout.h"
#include "cpu/lanes.h"

namespace torchfp8::cpu {

// `first_depth` is a multiple of kBlock, so that the panel starts with a whole tile.
struct Panel {
  int64_t first_line;
  int64_t lines;
  int64_t first_depth;
  int64_t depth;
};

// Writes [panel.lines, panel.depth] values. The panel lies within the padded matrix.
void decode_panel(const Lanes& lanes, const Quantized& x, const Panel& panel, float* values,
                  int threads);

}  // namespace torchfp8::cpu
