#include "cpu/panels.h"

#include "cpu/traversal.h"

namespace torchfp8::cpu {

void decode_panel(const Lanes& lanes, const Quantized& x, const Panel& panel, float* values,
                  int threads) {
  const int64_t pitch = padded(x.extent.depth);
  const int64_t run = x.scaling.tile.spans_axis() ? panel.depth : x.scaling.tile.columns;
  const int shares = thread_count(threads, panel.lines, panel.lines * panel.depth);
  in_shares(shares, panel.lines, [&](int /*share*/, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t line = panel.first_line + row;
      for (int64_t done = 0; done < panel.depth; done += run) {
        const int64_t depth = panel.first_depth + done;
        lanes.decode(x.data + (line * pitch) + depth, std::min(run, panel.depth - done),
                     x.scale_at(line, depth), x.scaling.format,
                     values + (row * panel.depth) + done);
      }
    }
  });
}

}  // namespace torchfp8::cpu
