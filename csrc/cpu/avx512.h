// What the files that use AVX-512 share. Include it only for x86-64.
#pragma once

// g++ 12 takes the intrinsics' deliberately undefined operands for a mistake.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define TORCHFP8_AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
