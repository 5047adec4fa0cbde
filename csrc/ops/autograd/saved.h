// What the stages of one Function leave for its backward.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "core/recipe.h"
#include "ops/support/tensors.h"

namespace torchfp8::ops {

// A stage has one method, `archive`, that lists its state for both of these classes. So backward
// reads the state in the order that forward wrote it.
//
// `saved` tensors are autograd's, which checks their versions and shows them to hooks. `held`
// values go around the hooks: a tensor among them is a few floats or belongs to someone else, and
// must stay the owner's, never an offloaded copy.
class StateWriter {
 public:
  template <class... Tensors>
  void saved(const Tensors&... tensors) {
    (tensors_.push_back(tensors), ...);
  }
  template <class... Values>
  void held(const Values&... values) {
    (values_.push_back(to_ivalue(values)), ...);
  }
  // Of a list whose items follow.
  template <class List>
  void length(const List& list) {
    held(std::ssize(list));
  }

  void finish(torch::autograd::AutogradContext* context) {
    context->save_for_backward(std::move(tensors_));
    context->saved_data["held"] = c10::ivalue::Tuple::create(std::move(values_));
    // Compiled autograd replaces no tensor inside a collection.
    for (size_t i = 0; i < held_tensors_.size(); ++i) {
      context->saved_data[std::to_string(i)] = std::move(held_tensors_[i]);
    }
  }

 private:
  // Compiled autograd can trace only what a context holds as IValues.
  template <class Value>
  c10::IValue to_ivalue(const Value& value) {
    if constexpr (std::is_same_v<Value, Tensor>) {
      if (value.defined()) {
        held_tensors_.push_back(value);
      }
      return value.defined();
    } else if constexpr (std::is_same_v<Value, Scaling>) {
      return to_text(value);
    } else {
      return value;
    }
  }

  std::vector<Tensor> tensors_;
  std::vector<c10::IValue> values_;
  c10::SmallVector<Tensor, 8> held_tensors_;
};

class StateReader {
 public:
  explicit StateReader(torch::autograd::AutogradContext* context)
      : context_(context),
        tensors_(context->get_saved_variables()),
        next_value_(context->saved_data["held"].toTupleRef().elements().begin()) {}

  template <class... Tensors>
  void saved(Tensors&... tensors) {
    ((tensors = std::move(tensors_[next_tensor_++])), ...);
  }
  template <class... Values>
  void held(Values&... values) {
    (read(values), ...);
  }
  template <class List>
  void length(List& list) {
    list.resize((next_value_++)->toInt());
  }

 private:
  template <class Value>
  void read(Value& value) {
    const c10::IValue& given = *next_value_++;
    if constexpr (std::is_same_v<Value, Tensor>) {
      value = given.toBool() ? context_->saved_data.at(std::to_string(next_held_++)).toTensor()
                             : Tensor();
    } else if constexpr (std::is_same_v<Value, Scaling>) {
      value = parse_scaling(given.toStringView());
    } else {
      value = given.to<Value>();
    }
  }

  torch::autograd::AutogradContext* context_;
  std::vector<Tensor> tensors_;
  size_t next_tensor_ = 0;
  size_t next_held_ = 0;
  const c10::IValue* next_value_;
};

}  // namespace torchfp8::ops
