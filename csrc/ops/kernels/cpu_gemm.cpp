#include "ops/kernels/cpu_gemm.h"

#include <ATen/Parallel.h>

#include <algorithm>

#include "cpu/panels.h"

namespace torchfp8::ops {
namespace {

// A panel is half a megabyte, so the pair stays in the L2 cache between decoding and multiplying.
// Each decoded element then serves a thousand multiplications, which hides its cost.
constexpr int64_t kPanelLines = 1024;
constexpr int64_t kPanelDepth = kBlock;

// Decodes panels of one operand into one buffer.
class Decoder {
 public:
  Decoder(const Fp8& operand, int64_t lines)
      : operand_(operand.view()),
        buffer_(allocate({std::min(lines, kPanelLines) * kPanelDepth}, at::kFloat, operand.data)) {}

  // Valid until the next call.
  Tensor decode(const cpu::Panel& panel) const {
    cpu::decode_panel(cpu::best_lanes(), operand_, panel, writable<float>(buffer_),
                      at::in_parallel_region() ? 1 : at::get_num_threads());
    return buffer_.as_strided({panel.lines, panel.depth}, {panel.depth, 1});
  }

 private:
  Quantized operand_;
  Tensor buffer_;
};

void multiply_in_panels(const Product& product, const Tensor& out, bool accumulates) {
  const int64_t depth = product.a.data.size(1);
  const Decoder a(product.a, product.m);
  const Decoder b(product.b, product.n);
  // A 16-bit output is summed in fp32, one tile at a time, and rounded once.
  const Tensor scratch =
      product.out_dtype == at::kFloat
          ? Tensor()
          : allocate({std::min(product.m, kPanelLines), std::min(product.n, kPanelLines)},
                     at::kFloat, out);
  for (int64_t row = 0; row < product.m; row += kPanelLines) {
    const int64_t rows = std::min(kPanelLines, product.m - row);
    for (int64_t column = 0; column < product.n; column += kPanelLines) {
      const int64_t columns = std::min(kPanelLines, product.n - column);
      const Tensor tile = out.narrow(0, row, rows).narrow(1, column, columns);
      Tensor sums = scratch.defined() ? scratch.narrow(0, 0, rows).narrow(1, 0, columns) : tile;
      if (accumulates && scratch.defined()) {
        sums.copy_(tile);
      }
      for (int64_t first = 0; first < depth; first += kPanelDepth) {
        const int64_t length = std::min(kPanelDepth, depth - first);
        sums.addmm_(a.decode({row, rows, first, length}),
                    b.decode({column, columns, first, length}).t(),
                    /*beta=*/first == 0 && !accumulates ? 0 : 1);
      }
      if (product.bias.defined()) {
        sums.add_(product.bias.narrow(0, column, columns));
      }
      if (scratch.defined()) {
        tile.copy_(sums);
      }
    }
  }
}

}  // namespace

Tensor multiply_on_cpu(const Product& product) {
  if (std::max(product.a.data.numel(), product.b.data.numel()) <= kPanelLines * kPanelDepth) {
    return multiply_dequantized(product);  // Each is no more than a panel.
  }
  Tensor out = allocate({product.m, product.n}, product.out_dtype, product.a.data);
  multiply_in_panels(product, out, /*accumulates=*/false);
  return out;
}

void add_on_cpu(const Product& product, const Tensor& sum) {
  multiply_in_panels(product, sum, /*accumulates=*/true);
}

}  // namespace torchfp8::ops
