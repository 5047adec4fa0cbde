// An MLP's activation, in blocks of 128x128 that are cast while they are in the cache.
#include <memory>
#include <vector>

#include "cpu/cast_block.h"
#include "cpu/kernels.h"
#include "cpu/vector_math.h"

namespace torchfp8::cpu {
namespace {

using Buffer = std::array<float, kBlock>;

TORCHFP8_VECTORIZED void evaluate(Activation activation, const float* gate, int count, float* value,
                                  float* slope) {
  if (activation == Activation::kGelu) {
#pragma omp simd
    for (int i = 0; i < count; ++i) {
      value[i] = Gaussian{}.at<VectorMath>(gate[i]).value;
      slope[i] = Gaussian{}.at<VectorMath>(gate[i]).slope;
    }
    return;
  }
  if (activation == Activation::kSquaredRelu) {
#pragma omp simd
    for (int i = 0; i < count; ++i) {
      value[i] = SquaredRelu{}.at<VectorMath>(gate[i]).value;
      slope[i] = SquaredRelu{}.at<VectorMath>(gate[i]).slope;
    }
    return;
  }
  const Logistic logistic = Logistic::of(activation);
#pragma omp simd
  for (int i = 0; i < count; ++i) {
    value[i] = logistic.at<VectorMath>(gate[i]).value;
    slope[i] = logistic.at<VectorMath>(gate[i]).slope;
  }
}

TORCHFP8_VECTORIZED void multiply(const float* a, const float* b, int count, float* product) {
#pragma omp simd
  for (int i = 0; i < count; ++i) {
    product[i] = a[i] * b[i];
  }
}

// One thread's working memory and its steps.
class BlockActivator {
 public:
  BlockActivator(const ActivationJob& job, const Lanes& lanes)
      : job_(job),
        lanes_(lanes),
        shape_(job.gate.x),
        casters_{{lanes, job.outputs[kOfGate].target(shape_.rows)},
                 {lanes, job.outputs[kOfUp].target(shape_.rows)},
                 {lanes, job.outputs[kHidden].target(shape_.rows)}} {
    ones_.fill(1);
  }

  void run(BlockPlace at) {
    at_ = at;
    columns_ = static_cast<int>(std::min<int64_t>(kBlock, shape_.columns - at.first_column()));
    const int rows = static_cast<int>(std::min<int64_t>(kBlock, shape_.rows - at.first_row()));
    for (Block& block : blocks_) {
      block.reset(rows);
    }
    if (!job_.is_backward()) {
      blocks_[kOfGate].load(lanes_, job_.gate.x, at);
      if (job_.up.exists()) {
        blocks_[kOfUp].load(lanes_, job_.up.x, at);
      }
    }
    for (int i = 0; i < rows; ++i) {
      compute_row(i);
    }
    for (int result = 0; result < kActivationResults; ++result) {
      if (const ActivationOutput& output = job_.outputs[result]; output.is_cast()) {
        casters_[result].cast(blocks_[result], output.place_of(at));
      }
    }
  }

 private:
  const float* read(const ActivationInput& input, int index, Buffer& buffer) const {
    const int64_t row = at_.first_row() + index;
    if (input.scale == nullptr) {
      return read_run(lanes_, input.x, row, at_.first_column(), columns_, buffer.data());
    }
    const Quantized saved{static_cast<const uint8_t*>(input.x.data),
                          input.scale,
                          kSavedScaling,
                          {shape_.rows, shape_.columns}};
    lanes_.decode(saved.data + (row * padded(shape_.columns)) + at_.first_column(),
                  padded(columns_), saved.scale_at(row, at_.first_column()), kSavedScaling.format,
                  buffer.data());
    return buffer.data();
  }

  const float* input_row(ActivationResult which, int index, Buffer& buffer) const {
    const ActivationInput& input = which == kOfGate ? job_.gate : job_.up;
    if (!input.exists()) {
      return ones_.data();
    }
    return job_.is_backward() ? read(input, index, buffer) : blocks_[which].row(index);
  }

  void compute_row(int index) {
    const int count = padded(columns_);
    Buffer inputs[3];
    Buffer value;
    Buffer slope;
    const float* up = input_row(kOfUp, index, inputs[0]);
    evaluate(job_.activation, input_row(kOfGate, index, inputs[1]), count, value.data(),
             slope.data());
    if (job_.is_backward()) {
      const float* grad = read({job_.grad}, index, inputs[2]);
      multiply(grad, up, count, inputs[1].data());
      finish(kOfGate, index, inputs[1].data(), slope.data());
      finish(kOfUp, index, grad, value.data());
    }
    round_through(halves_.data(), value.data());
    finish(kHidden, index, value.data(), up);
  }

  // A row of a result is a * b, rounded.
  void finish(ActivationResult result, int index, const float* a, const float* b) {
    const ActivationOutput& output = job_.outputs[result];
    if (!output.is_written()) {
      return;
    }
    float* row = blocks_[result].own_row(index);
    multiply(a, b, padded(columns_), row);
    void* target = halves_.data();
    if (output.values != nullptr) {
      const int64_t offset =
          ((at_.first_row() + index) * output.width) + output.first_column + at_.first_column();
      target = static_cast<char*>(output.values) + (offset * element_bytes(shape_.dtype));
    }
    round_through(target, row);
  }

  void round_through(void* target, float* values) const {
    if (shape_.dtype != Dtype::kFloat32 || target != halves_.data()) {
      lanes_.narrow(values, columns_, shape_.dtype, target);
    }
    if (shape_.dtype != Dtype::kFloat32) {
      lanes_.widen(target, shape_.dtype, columns_, values);
    }
  }

  const ActivationJob& job_;
  const Lanes& lanes_;
  Matrix shape_;
  BlockCaster casters_[kActivationResults];
  Block blocks_[kActivationResults];
  BlockPlace at_{};
  int columns_ = 0;
  Buffer ones_;
  std::array<uint16_t, kBlock> halves_;
};

}  // namespace

void CpuKernels::activate(const ActivationJob& job) const {
  const Matrix& shape = job.gate.x;
  for (const ActivationOutput& output : job.outputs) {
    clear_line_amaxes(output.target(shape.rows));
  }
  const int64_t across = ceil_div(shape.columns, kBlock);
  const int64_t blocks = ceil_div(shape.rows, kBlock) * across;
  const int shares = thread_count(threads_, blocks, shape.rows * shape.columns);
  in_shares(shares, blocks, [&](int /*share*/, int64_t begin, int64_t end) {
    const auto activator = std::make_unique<BlockActivator>(job, lanes_);
    for (int64_t index = begin; index < end; ++index) {
      activator->run(BlockPlace::at(index, across));
    }
  });
}

// It is `activate`, with casts that only measure.
void CpuKernels::measure_activation(const ActivationJob& job) const {
  constexpr Scaling kByLine{.tile = {.rows = 1, .columns = 0}};
  const int64_t rows = job.gate.x.rows;
  ActivationJob measuring = job;
  std::vector<float> of_blocks[kActivationResults];
  for (int result = 0; result < kActivationResults; ++result) {
    const ActivationOutput& given = job.outputs[result];
    ActivationOutput& output = measuring.outputs[result];
    output = {.width = given.width, .first_column = given.first_column};
    if (given.report.lines != nullptr) {
      output.rows = {.scaling = kByLine, .tile_amax = given.report.lines};
      output.columns = {.scaling = kByLine, .tile_amax = given.report.lines + rows};
    }
    if (given.report.candidates != nullptr) {
      std::vector<float>& own = of_blocks[given.first_column > 0 ? kOfGate : result];
      own.resize(ceil_div(rows, kBlock) * ceil_div(given.width, kBlock));
      output.block_amax = own.data();
    }
  }
  if (!job.is_known()) {
    activate(measuring);
  }
  for (int result = 0; result < kActivationResults; ++result) {
    const ActivationOutput& output = job.outputs[result];
    if (const std::vector<float>& own = of_blocks[result]; !own.empty()) {
      const uint32_t amax = largest_magnitude(own.data(), std::ssize(own));
      std::fill_n(output.report.candidates, kAmaxCandidates,
                  output.is_known() ? *output.known : from_bits(amax));
    }
  }
}

}  // namespace torchfp8::cpu
