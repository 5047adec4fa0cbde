// What the operators that cast groups share: the sizes, the measuring pass and the casts' buffers.
#pragma once

#include "core/kernels.h"
#include "ops/kernels/grouped.h"

namespace torchfp8::ops {

class GroupedCast {
 public:
  // Runs a kernel that computes the elements and casts them as the job says. The job's `x` has
  // their shape and no data. `writes` is false for the pass that only measures.
  using Pass = c10::function_ref<void(const Kernels&, const GroupedQuantizeJob&, bool writes)>;

  // With a table, of tokens [height, width]. Without, of a stack [groups, height, width].
  GroupedCast(const Tensor& beside, const OptionalTensor& table, SymInt groups, SymInt height,
              SymInt width, int64_t least_depth = 0);

  // Each row's amax, then that of each column within each group.
  Tensor line_amaxes(Pass pass) const;
  // `lines` is the result of that. If it is undefined, tiles that span an axis are measured first.
  GroupedCasts casts(OptionalText rows, OptionalText columns, Tensor lines, Pass pass) const;

 private:
  bool is_stack() const { return !table_.defined(); }
  SymInt row_amaxes() const { return is_stack() ? groups_ * height_ : grouped_lines(height_); }
  SymInt all_amaxes() const { return row_amaxes() + (groups_ * width_); }
  // Idle groups have padding to write even when there is no token.
  bool has_blocks() const { return width_ > 0 && (!is_stack() || (groups_ > 0 && height_ > 0)); }
  Fp8 empty_cast(OptionalText text, bool is_colwise) const;
  GroupedQuantizeJob job(const Orientation& rows, const Orientation& columns) const;

  Tensor beside_;
  Tensor table_;
  SymInt groups_;
  SymInt height_;
  SymInt width_;
  int64_t least_depth_;
};

}  // namespace torchfp8::ops
