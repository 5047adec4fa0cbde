// What a device must provide. Pointers belong to that device; nothing here knows of torch.
#pragma once

#include "core/activation_job.h"
#include "core/gate_job.h"
#include "core/grouped_job.h"
#include "core/history.h"
#include "core/loss_job.h"
#include "core/producer_job.h"
#include "core/quantize_job.h"
#include "core/rope_job.h"
#include "core/rounding_job.h"
#include "core/transpose_job.h"

namespace torchfp8 {

class Kernels {
 public:
  Kernels() = default;
  Kernels(const Kernels&) = delete;
  Kernels& operator=(const Kernels&) = delete;
  virtual ~Kernels() = default;

  // Writes `count` values whose maximum is x's amax. If `known` is given and points to a positive
  // value, that stands in for the amax, and x is not read. `x` may be empty.
  virtual void amax_candidates(const Matrix& x, const float* known, float* candidates,
                               int count) const = 0;
  virtual void scale(const float* amax, int64_t count, const Scaling& scaling, float* scale,
                     float* multiplier) const = 0;
  virtual void quantize(const QuantizeJob& job) const = 0;
  virtual void transpose(const TransposeJob& job) const = 0;
  // Writes [padded(lines), padded(depth)] values. `x` is not empty.
  virtual void dequantize(const Quantized& x, void* values, Dtype dtype) const = 0;
  virtual void round_stochastically(const RoundingJob& job) const = 0;

  virtual void group_table(const GroupTableJob& job) const = 0;
  virtual void grouped_quantize(const GroupedQuantizeJob& job) const = 0;
  virtual void requantize(const RequantizeJob& job) const = 0;
  virtual void gate(const GateJob& job) const = 0;
  virtual void sum_rows(const SumRowsJob& job) const = 0;
  virtual void fill_spare_rows(const SpareRowsJob& job) const = 0;

  virtual void advance_history(const AdvanceJob& job) const = 0;
  virtual void record_amax(const RecordJob& job) const = 0;

  virtual void cross_entropy(const CrossEntropyJob& job) const = 0;

  virtual void norm(const NormJob& job) const = 0;
  virtual int64_t norm_shares(const Matrix& x) const = 0;
  virtual void norm_backward(const NormBackwardJob& job) const = 0;

  virtual int64_t rope_shares(const RopeJob& job) const = 0;
  virtual void rope(const RopeJob& job) const = 0;

  // The first pass, which casts need if their tiles span an axis; then the one that writes.
  virtual void measure_activation(const ActivationJob& job) const = 0;
  virtual void activate(const ActivationJob& job) const = 0;
};

}  // namespace torchfp8
