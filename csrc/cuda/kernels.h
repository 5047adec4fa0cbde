// The CUDA kernels. Each call enqueues work on one stream and never waits for it.
#pragma once

#include "core/kernels.h"

struct CUstream_st;

namespace torchfp8::cuda {

class CudaKernels final : public Kernels {
 public:
  explicit CudaKernels(CUstream_st* stream) : stream_(stream) {}

  void amax_candidates(const Matrix& x, const float* known, float* candidates,
                       int count) const override;
  void scale(const float* amax, int64_t count, const Scaling& scaling, float* scale,
             float* multiplier) const override;
  void quantize(const QuantizeJob& job) const override;
  void transpose(const TransposeJob& job) const override;
  void dequantize(const Quantized& x, void* values, Dtype dtype) const override;
  void round_stochastically(const RoundingJob& job) const override;
  void group_table(const GroupTableJob& job) const override;
  void grouped_quantize(const GroupedQuantizeJob& job) const override;
  void requantize(const RequantizeJob& job) const override;
  void gate(const GateJob& job) const override;
  void sum_rows(const SumRowsJob& job) const override;
  void fill_spare_rows(const SpareRowsJob& job) const override;
  void advance_history(const AdvanceJob& job) const override;
  void record_amax(const RecordJob& job) const override;
  void cross_entropy(const CrossEntropyJob& job) const override;
  void norm(const NormJob& job) const override;
  int64_t norm_shares(const Matrix& x) const override;
  void norm_backward(const NormBackwardJob& job) const override;
  int64_t rope_shares(const RopeJob& job) const override;
  void rope(const RopeJob& job) const override;
  void measure_activation(const ActivationJob& job) const override;
  void activate(const ActivationJob& job) const override;

 private:
  CUstream_st* stream_;
};

}  // namespace torchfp8::cuda
