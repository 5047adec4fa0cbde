// Holds a cuBLASLt scale mode against the emulated product, the first time that a device uses it.
#pragma once

#include <random>

#include "ops/kernels/gemm_routes.h"

namespace torchfp8::ops {

// Gives nothing if the library refuses the product.
using Multiply = c10::function_ref<OptionalTensor(const Product&)>;

// On the CPU. Magnitudes change with every kind of tile, so that a misplaced scale shows.
Tensor check_sample(int64_t rows, int64_t columns, std::minstd_rand& random);

// Runs a small product with the tiles and device of `like`. It waits for that device.
cuda::Verdict check_mode(const Product& like, cuda::Route route, Multiply multiply);

}  // namespace torchfp8::ops
