// Tables of groups, and the check of each group's cast against the reference's cast of it alone.
#pragma once

#include "support/inputs.h"

namespace torchfp8::test {

using Offsets = std::vector<int32_t>;

struct Table {
  Table(const Backend& backend, const Offsets& offsets, int64_t rows)
      : count(static_cast<int32_t>(offsets.size())),
        words(backend, group_table_size<int64_t>(rows, count)) {
    const Buffer<int32_t> ends(backend, offsets);
    backend.kernels->group_table({.offsets = ends.data(),
                                  .rows = static_cast<int32_t>(rows),
                                  .table = {words.data(), count}});
    on_host = words.read();
  }

  GroupTable<const int32_t> view() const { return {words.data(), count}; }
  int32_t fault() const { return GroupTable<const int32_t>{on_host.data(), count}.fault(); }

  int32_t count;
  Buffer<int32_t> words;
  Offsets on_host;
};

// Both orientations of all groups, made in the operator's steps. The buffers have its exact sizes.
struct Casts {
  using Kernel = std::function<void(const GroupedQuantizeJob&)>;

  Casts(const Backend& backend, GroupedQuantizeJob job, const Scaling& scaling,
        const Kernel& kernel);

  reference::Fp8Matrix rowwise;
  reference::Fp8Matrix colwise;
};

void check_casts_of_tokens(const Casts& casts, const Values& x, const Offsets& ends,
                           const Scaling& scaling);
// `x` has the rows of `count` matrices, each below the one before.
void check_casts_of_stack(const Casts& casts, const Values& x, int64_t count,
                          const Scaling& scaling);

}  // namespace torchfp8::test
