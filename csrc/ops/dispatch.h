// Calls an operator through the dispatcher, as autograd Functions must: tracing, profiling and
// tensor subclasses all see the call there.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <utility>

namespace torchfp8::ops {

// `kKernel` lends its signature, and tells one operator's cached handle from another's.
template <auto& kKernel, class... Arguments>
auto dispatch(const char* name, Arguments&&... arguments) {
  static const auto handle = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow(name, "")
                                 .typed<std::remove_reference_t<decltype(kKernel)>>();
  return handle.call(std::forward<Arguments>(arguments)...);
}

}  // namespace torchfp8::ops
