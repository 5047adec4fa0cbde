// The kernels for experts. They read the groups' sizes on the device, so the host never waits, and
// their launches do not depend on how many groups there are. See Note [Groups].
#include "cuda/activation.cuh"
#include "cuda/grouped_block.cuh"
#include "cuda/kernels.h"

namespace torchfp8::cuda {
namespace {

constexpr int kTableThreads = 256;
constexpr int kFillThreads = 256;
constexpr int64_t kFillBlocks = 1024;  // They all fit on an H100 at once.

#if __CUDA_ARCH__ >= 1000  // There, the registers that three blocks leave each would spill.
constexpr int kBlocksPerSm = 2;
#else
[[maybe_unused]] constexpr int kBlocksPerSm = kCastBlocksPerSm;  // The harness has no bounds.
#endif

// One block. The sums are a chain of a few instructions for each group, which one thread follows.
__global__ void __launch_bounds__(kTableThreads) group_table_kernel(const GroupTableJob job) {
  if (threadIdx.x == 0) {
    sum_groups(job);
  }
  __syncthreads();
  const int32_t bands = most_bands(job.rows, job.table.groups);
  for (auto band = static_cast<int32_t>(threadIdx.x); band < bands; band += kTableThreads) {
    assign_band(job.table, band);
  }
}

// The quantize kernel, with each block of 128x128 inside one group. The grid has the most blocks
// that any offsets need, and those left over return at once.
// Traffic per element: the input once, and one byte for each orientation.
template <Dtype kDtype>
__global__ void __launch_bounds__(kCastThreads, kDtype == Dtype::kFloat32 ? 2 : kBlocksPerSm)
    grouped_quantize_kernel(const TORCHFP8_GRID_CONSTANT GroupedQuantizeJob job, bool vectorizable,
                            unsigned blocks_across) {
  TORCHFP8_SHARED(GroupedShared, shared);
  const GroupedBlock block(job, blocks_across);
  if (block.exists()) {
    block.cast(load_patch<kDtype, false>(matrix_of(job, block.group), vectorizable, block.at), job,
               nullptr, shared);
  }
}

// The same, for a stack that is read from its FP8 bytes. A patch lies within one tile of each of
// its rows, so it reads 8 scales, through the L1 cache.
// Traffic per element: one byte read, and one for each orientation.
__global__ void __launch_bounds__(kCastThreads, 2)
    requantize_kernel(const TORCHFP8_GRID_CONSTANT RequantizeJob job, unsigned blocks_across) {
  TORCHFP8_SHARED(GroupedShared, shared);
  const GroupedBlock block(job.result, blocks_across);
  const Quantized& source = job.source;
  const PatchCorner corner(block, job.result.x.columns);
  const int64_t first_line = block.group.index * job.result.x.rows;
  uint2 codes[kOctet];
  float scales[kOctet];
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    const int64_t line = first_line + corner.readable_row(i);
    const uint8_t* data = source.data + (line * padded(source.extent.depth)) + corner.column;
    codes[i] = load_global(reinterpret_cast<const uint2*>(data));
    scales[i] = source.scale_at(line, corner.column);
  }
  Patch<Dtype::kBFloat16> patch;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    const Floats values = Floats::decoded(codes[i], scales[i], source.scaling.format);
    patch.rows[i] = corner.kept(i, Octet<Dtype::kBFloat16>::from(values.at));
  }
  block.cast(patch, job.result, nullptr, shared);
}

// A thread owns eight columns of one token. Traffic: each row is read once, and each sum written.
template <Dtype kDtype>
__global__ void __launch_bounds__(kFillThreads) sum_rows_kernel(const SumRowsJob job) {
  const int64_t octets = ceil_div(job.width, kOctet);
  const int64_t own = (int64_t{blockIdx.x} * kFillThreads) + threadIdx.x;
  const int64_t token = own / octets;
  const int64_t column = (own - (token * octets)) * kOctet;
  if (token >= job.tokens) {
    return;
  }
  float sums[kOctet] = {};
  const auto add = [&](const Octet<kDtype>& row) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      sums[i] += row[i];
    }
  };
  if (job.width % kOctet == 0) {
#pragma unroll 2
    for (int64_t choice = 0; choice < job.choices; ++choice) {
      add(Octet<kDtype>::load(job.rows, (job.row_of(token, choice) * job.width) + column));
    }
    Octet<kDtype>::from(sums).store(job.sums, (token * job.width) + column);
    return;
  }
#pragma unroll 1
  for (int64_t choice = 0; choice < job.choices; ++choice) {
    const int64_t offset = (job.row_of(token, choice) * job.width) + column;
    add(Octet<kDtype>::gather(job.rows, offset, 1, job.width - column));
  }
  Octet<kDtype>::from(sums).scatter(job.sums, (token * job.width) + column, job.width - column);
}

// Threads stride over vectors of 16 bytes. Traffic: the spare rows, written once.
__global__ void __launch_bounds__(kFillThreads) spare_rows_kernel(const SpareRowsJob job) {
  const uint32_t pair = job.filling() * 0x10001U;
  const int64_t end = job.rows * job.width / kOctet;
  const int64_t stride = int64_t{gridDim.x} * kFillThreads;
  const int64_t own = (int64_t{blockIdx.x} * kFillThreads) + threadIdx.x;
  for (int64_t vector = (job.first_element() / kOctet) + own; vector < end; vector += stride) {
    store_global(reinterpret_cast<uint4*>(job.values) + vector, uint4{pair, pair, pair, pair});
  }
}

}  // namespace

void CudaKernels::group_table(const GroupTableJob& job) const {
  launch(group_table_kernel, 1, kTableThreads, stream_, job);
}

void CudaKernels::grouped_quantize(const GroupedQuantizeJob& job) const {
  const int64_t across = ceil_div(job.x.columns, kBlock);
  const bool vectorizable =
      is_vectorizable(job.x) && job.stack_stride * element_bytes(job.x.dtype) % sizeof(uint4) == 0;
  with_dtype(job.x.dtype, [&]<Dtype kDtype>() {
    launch(grouped_quantize_kernel<kDtype>, across * job.bands(), kCastThreads, stream_, job,
           vectorizable, static_cast<unsigned>(across));
  });
}

void CudaKernels::requantize(const RequantizeJob& job) const {
  const int64_t across = ceil_div(job.result.x.columns, kBlock);
  launch(requantize_kernel, across * job.result.bands(), kCastThreads, stream_, job,
         static_cast<unsigned>(across));
}

void CudaKernels::sum_rows(const SumRowsJob& job) const {
  const int64_t blocks = ceil_div(job.tokens * ceil_div(job.width, kOctet), kFillThreads);
  with_dtype(job.dtype, [&]<Dtype kDtype>() {
    launch(sum_rows_kernel<kDtype>, blocks, kFillThreads, stream_, job);
  });
}

void CudaKernels::fill_spare_rows(const SpareRowsJob& job) const {
  const int64_t blocks = ceil_div(job.rows * job.width / kOctet, kFillThreads);
  launch(spare_rows_kernel, smaller(blocks, kFillBlocks), kFillThreads, stream_, job);
}

}  // namespace torchfp8::cuda
