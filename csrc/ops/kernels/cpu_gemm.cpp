#include "ops/kernels/cpu_gemm.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/native/CPUBlas.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "cpu/bf16_gemm.h"
#include "cpu/panels.h"
#include "ops/kernels/operators.h"

namespace torchfp8::ops {
namespace {

// oneDNN compiles a kernel for each shape and keeps it. The strips' fixed pitches and rounded sides
// bound their number, whatever the matrices are.
void multiply_strip(const cpu::StripProduct& strip) {
  at::native::cpublas::brgemm(strip.rows, strip.columns, strip.depth, cpu::kDecodedPitch,
                              cpu::kStripWidth, cpu::kStripWidth, strip.adds,
                              reinterpret_cast<const at::BFloat16*>(strip.a),
                              reinterpret_cast<const at::BFloat16*>(strip.b), strip.sums);
}

// Gives the thread's AMX tiles back.
auto release_afterwards() {
  return c10::make_scope_exit([] { at::native::cpublas::brgemm_release(); });
}

// A build of torch may lack oneDNN's kernels, and ONEDNN_MAX_CPU_ISA may forbid them.
bool torch_multiplies_strips() {
  const std::vector<uint16_t> zeros(size_t{kPadding} * cpu::kDecodedPitch);
  std::array<float, size_t{kPadding} * cpu::kStripWidth> sums{};
  try {
    const auto release = release_afterwards();
    multiply_strip(
        {kPadding, kPadding, 2 * kPadding, false, zeros.data(), zeros.data(), sums.data()});
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

void multiply_in_bf16(const Product& product, const Tensor& out, bool accumulates) {
  const Tensor bias = product.bias.defined() ? product.bias.contiguous() : Tensor();
  const cpu::Bf16Gemm gemm({.a = product.a.view(),
                            .b = product.b.view(),
                            .m = product.m,
                            .n = product.n,
                            .bias = readable<void>(bias),
                            .out = writable<void>(out),
                            .dtype = checked_dtype(product.out_dtype, "out_dtype"),
                            .accumulates = accumulates,
                            .multiply = multiply_strip},
                           at::in_parallel_region() ? 1 : at::get_num_threads());
  const c10::DataPtr workspaces =
      c10::GetCPUAllocator()->allocate(gemm.threads() * gemm.workspace_bytes());
  std::atomic<int64_t> next_tile = 0;
  at::parallel_for(0, gemm.threads(), 1, [&](int64_t thread, int64_t /*end*/) {
    const auto release = release_afterwards();
    auto* workspace = static_cast<std::byte*>(workspaces.get()) + (thread * gemm.workspace_bytes());
    for (int64_t tile = next_tile++; tile < gemm.tiles(); tile = next_tile++) {
      gemm.compute_tile(tile, workspace);
    }
  });
}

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

bool has_one_panel_each(const Product& product) {
  return std::max(product.a.data.numel(), product.b.data.numel()) <= kPanelLines * kPanelDepth;
}

}  // namespace

bool cpu_multiplies_in_bf16() {
  if (!cpu::has_bf16_instructions() || !at::globalContext().userEnabledMkldnn()) {
    return false;
  }
  static const bool works = torch_multiplies_strips();
  return works;
}

Tensor multiply_on_cpu(const Product& product) {
  const bool in_bf16 = cpu_multiplies_in_bf16();
  if (!in_bf16 && has_one_panel_each(product)) {
    return multiply_dequantized(product);
  }
  Tensor out = allocate({product.m, product.n}, product.out_dtype, product.a.data);
  (in_bf16 ? multiply_in_bf16 : multiply_in_panels)(product, out, /*accumulates=*/false);
  return out;
}

void add_on_cpu(const Product& product, const Tensor& sum) {
  if (cpu_multiplies_in_bf16()) {
    multiply_in_bf16(product, sum, /*accumulates=*/true);
  } else if (has_one_panel_each(product) && sum.scalar_type() == at::kFloat) {
    const auto [a, b] = decoded_factors(product, at::kFloat, product.n);
    sum.addmm_(a, b);
  } else {
    multiply_in_panels(product, sum, /*accumulates=*/true);
  }
}

}  // namespace torchfp8::ops
