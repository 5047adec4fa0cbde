// Calls an operator through the dispatcher, as autograd Functions must: tracing, profiling and
// tensor subclasses all see the call there.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <utility>

namespace torchfp8::ops {

template <auto& kKernel>
auto find_operator(const char* name, const char* overload = "") {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow(name, overload)
      .typed<std::remove_reference_t<decltype(kKernel)>>();
}

// `kKernel` lends its signature, and tells one operator's cached handle from another's.
template <auto& kKernel, class... Arguments>
auto dispatch(const char* name, Arguments&&... arguments) {
  static const auto handle = find_operator<kKernel>(name);
  return handle.call(std::forward<Arguments>(arguments)...);
}

// Defines an operator that only calls others, perhaps inside an autograd Function. The compiler
// traces through it. Registered for Autograd alone, it would fail under inference_mode.
template <class Function>
void define_composite(torch::Library& library, const char* schema, Function function) {
  library.def(schema, torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, function),
              {at::Tag::pt2_compliant_tag});
}

}  // namespace torchfp8::ops
