// The stage of a block between an MLP's GEMMs, whose operators write each GEMM's operands
// themselves. It saves gate and up, and nothing of the hidden activation: the transposed cast of
// that comes from the same pass as their gradients.
#pragma once

#include "core/activation_job.h"
#include "ops/kernels/activation.h"

namespace torchfp8::ops {

enum class Saving : uint8_t { kNothing, kValues, kFp8 };

// A result of the activation, for the layer that has these delayed amaxes.
struct Request {
  ResultSpec forms;
  Tensor delayed_amaxes;
};

class ActivationStage {
 public:
  ActivationStage() = default;
  // With `is_packed`, gate and up lie side by side in one tensor.
  ActivationStage(std::string_view name, bool is_packed) : name_(name), is_packed_(is_packed) {}

  // `second` may be undefined.
  Produced forward(const Tensor& first, const Tensor& second, const Request& hidden, Saving saving);
  // The results of ActivationResult. If it is packed, both gradients are the first.
  std::array<Produced, kActivationResults> backward(
      const Tensor& grad, const std::array<Request, kActivationResults>& requests) const;

  bool is_packed() const { return is_packed_; }
  bool has_saved() const { return gate_.data.defined(); }
  bool takes_two_tensors() const { return up_.data.defined() && !is_packed_; }

  template <class Archive>
  void archive(Archive& state) {
    state.held(name_, is_packed_);
    state.saved(gate_.data, gate_.scale, up_.data, up_.scale);
  }

 private:
  std::string name_;
  bool is_packed_ = false;
  Fp8 gate_;  // Values have no scale.
  Fp8 up_;
};

}  // namespace torchfp8::ops
