#include "ops/kernels/mode_check.h"

#include <ATen/ops/empty.h>

#include <cmath>

#include "ops/kernels/operators.h"

namespace torchfp8::ops {
namespace {

using cuda::Verdict;

// The depth passes the four blocks that square scales are padded to. The sides differ, and each
// passes a block. The larger pair is for a library that refuses the smaller.
constexpr int64_t kDepth = 640;
constexpr std::array<std::array<int64_t, 2>, 2> kSides{{{144, 160}, {512, 384}}};
// As a share of the sum of the terms' magnitudes. Rounding to bf16 costs up to 2^-8 of that, and
// tensor cores keep about 14 bits of each partial sum. A misplaced scale costs many times more.
constexpr double kTolerance = 0x1p-7;

// With e4m3 and scales that are powers of two, the values are exact even in bf16 and TF32. So the
// reference does not depend on torch's settings for the precision of products.
Fp8 sample_operand(int64_t lines, Tile tile, std::minstd_rand& random) {
  const Scaling scaling{.tile = tile, .rounding = Rounding::kE8M0};
  const QuantizeResult result =
      quantize(check_sample(lines, kDepth, random), to_text(scaling), {}, {}, {}, false, false);
  return {.data = or_undefined(std::get<0>(result)),
          .scale = or_undefined(std::get<1>(result)),
          .scaling = scaling};
}

Product moved_to(c10::Device device, Product product) {
  for (Tensor* tensor :
       {&product.a.data, &product.a.scale, &product.b.data, &product.b.scale, &product.bias}) {
    *tensor = tensor->to(device);
  }
  return product;
}

// NaN is not close.
bool is_close(const Tensor& result, Product product) {
  const Tensor magnitudes =
      decoded(product.a, at::kFloat).abs_().mm(decoded(product.b, at::kFloat).abs_().t());
  product.out_dtype = at::kFloat;
  product.bias = product.bias.to(at::kFloat);
  const Tensor error = multiply_dequantized(product).sub_(result).abs_();
  return error.le(magnitudes.add_(product.bias.abs()).mul_(kTolerance)).all().item<bool>();
}

}  // namespace

Tensor check_sample(int64_t rows, int64_t columns, std::minstd_rand& random) {
  Tensor x = at::empty({rows, columns}, at::TensorOptions(at::kCPU).dtype(at::kFloat));
  auto* next = writable<float>(x);
  std::uniform_real_distribution<float> uniform(-1, 1);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      const int64_t exponent = (i % 3) + ((i / 5 + j / 32) % 2) + ((i / kBlock + j / kBlock) % 3);
      *next++ = std::ldexp(uniform(random), static_cast<int>(exponent));
    }
  }
  return x;
}

// The operands and the reference are the CPU's, so the verdict is on the library alone.
Verdict check_mode(const Product& like, cuda::Route route, Multiply multiply) {
  // Not torch's generator, whose stream is the user's. Each mode has its own values, so an output
  // that is never written cannot pass on what an earlier check left in that memory.
  std::minstd_rand random(1 + cuda::mode_of(route, like.a.scaling, like.b.scaling));
  for (const auto [m, n] : kSides) {
    // The bias is about as large as the sums.
    const Product product{.a = sample_operand(m, like.a.scaling.tile, random),
                          .b = sample_operand(n, like.b.scaling.tile, random),
                          .m = m,
                          .n = n,
                          .bias = check_sample(1, n, random)[0].mul(256).to(at::kBFloat16),
                          .out_dtype = at::kBFloat16,
                          .fast_accum = true};
    if (const OptionalTensor result = multiply(moved_to(like.a.data.device(), product))) {
      return is_close(result->cpu(), product) ? Verdict::kRight : Verdict::kWrong;
    }
  }
  return Verdict::kRefused;
}

}  // namespace torchfp8::ops
