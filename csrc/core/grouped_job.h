// One pass over all groups, and each group's share of it as a dense cast. See Note [Groups].
#pragma once

#include <utility>

#include "core/groups.h"
#include "core/quantize_job.h"

namespace torchfp8 {

// Tokens that a table divides, or a stack of equal matrices. Only tokens may have no rows.
//
// Each orientation's pointers are the first group's. An amax or a multiplier is for a tile that
// spans an axis: one for each group, or for each line of each. For tokens' rows there are
// grouped_lines() of them, and no scale is written. `tile_amax` starts as zeros.
struct GroupedQuantizeJob {
  Matrix x;                         // All tokens, or the stack's first matrix.
  GroupTable<const int32_t> table;  // A stack has no words.
  int64_t stack_stride = 0;         // In elements.
  Orientation rows;
  Orientation columns;
  int64_t least_depth = 0;  // Of tokens' colwise data.

  TORCHFP8_INLINE bool is_stack() const { return table.words == nullptr; }
  int64_t bands() const {
    return is_stack() ? table.groups * ceil_div(x.rows, kBlock)
                      : most_bands<int64_t>(x.rows, table.groups);
  }
};

// The same work, arranged so that a stack of transposed matrices is read along its memory.
inline GroupedQuantizeJob with_stack_along_memory(GroupedQuantizeJob job) {
  if (job.is_stack() && is_column_major(job.x)) {
    job.x = transposed(job.x);
    std::swap(job.rows, job.columns);
  }
  return job;
}

// A stack that exists only as FP8, cast anew from its bytes. They pass through bf16, in registers.
struct RequantizeJob {
  Quantized source;           // One tall matrix, of each group's rows in turn.
  GroupedQuantizeJob result;  // Its `x` gives one group's shape, and has no data.
};

// Whether `band` is one of the group's, and all of the group lies within the job's buffers. Only a
// spoiled table fails this, and the host cannot check one that lies on a GPU.
TORCHFP8_INLINE bool is_in_bounds(const GroupedQuantizeJob& job, const Group& group,
                                  unsigned band) {
  // As unsigned numbers, negative ones are too large.
  const auto fits = [](uint32_t first, uint32_t count, uint32_t size) {
    return count <= size && first <= size - count;
  };
  const auto rows = static_cast<int32_t>(job.x.rows);
  if (!fits(group.first_row, group.rows, rows)) {
    return false;
  }
  const auto bands = static_cast<uint32_t>(ceil_div(group.padded_rows(), kBlock));
  return group.first_depth % kGroupPadding == 0 &&
         fits(group.first_depth, group.padded_rows(), grouped_depth(rows, job.table.groups)) &&
         fits(group.first_band, bands, most_bands(rows, job.table.groups)) &&
         fits(group.first_row_band, 0, group.first_band) && band - group.first_band < bands;
}

// The group that one of the job's bands belongs to. Its index is kNoGroup if there is none.
TORCHFP8_INLINE Group group_at(const GroupedQuantizeJob& job, unsigned band) {
  if (job.is_stack()) {
    const auto bands = ceil_div(static_cast<unsigned>(job.x.rows), kBlock);
    return {.index = static_cast<int32_t>(band / bands),
            .rows = static_cast<int32_t>(job.x.rows),
            .first_band = static_cast<int32_t>(band / bands * bands)};
  }
  const int32_t index = job.table.group_of(band);
  if (index < 0 || index >= job.table.groups) {
    return {.index = kNoGroup};
  }
  Group group = job.table[index];
  group.index = is_in_bounds(job, group, band) ? index : kNoGroup;
  return group;
}

// The block of `group` that is the job's block `whole`.
TORCHFP8_INLINE BlockPlace place_in(const Group& group, const BlockPlace& whole,
                                    unsigned blocks_across) {
  const unsigned down = whole.down - group.first_band;
  return {down, whole.across, (down * blocks_across) + whole.across};
}

TORCHFP8_INLINE Matrix matrix_of(const GroupedQuantizeJob& job, const Group& group) {
  Matrix x = job.x;
  const int64_t first = (group.index * job.stack_stride) + (group.first_row * x.row_stride);
  x.data = static_cast<const char*>(x.data) + (first * element_bytes(x.dtype));
  x.rows = group.rows;
  return x;
}

// `side`, with each pointer that it has moved on by so many entries.
TORCHFP8_INLINE Orientation advanced(Orientation side, int64_t data, int64_t scales,
                                     int64_t tiles) {
  const auto advance = [](auto*& pointer, int64_t count) {
    pointer += pointer == nullptr ? 0 : count;
  };
  auto* scale = static_cast<char*>(side.scale);
  advance(scale, side.scaling.is_mx() ? scales : scales * int{sizeof(float)});
  side.scale = scale;
  advance(side.data, data);
  advance(side.amax, tiles);
  advance(side.multiplier, tiles);
  advance(side.tile_amax, tiles);
  return side;
}

TORCHFP8_INLINE Orientation stacked(const Orientation& side, int64_t index, Extent extent) {
  return advanced(side, index * padded(extent.lines) * padded(extent.depth),
                  index * scale_count(side.scaling, extent.lines, extent.depth),
                  side.scaling.tile.is_tensor() ? index : index * extent.lines);
}

TORCHFP8_INLINE Orientation rows_of(const GroupedQuantizeJob& job, const Group& group) {
  const int64_t width = job.x.columns;
  if (job.is_stack()) {
    return stacked(job.rows, group.index, {job.x.rows, width});
  }
  if (group.rows == 0) {
    return {};  // The next group's scales start where its own would.
  }
  const int64_t first_scale = group.first_rowwise_scale(job.rows.scaling, width);
  return advanced(job.rows, group.first_row * padded(width), first_scale, first_scale);
}

TORCHFP8_INLINE Orientation columns_of(const GroupedQuantizeJob& job, const Group& group) {
  const int64_t width = job.x.columns;
  if (job.is_stack()) {
    return stacked(job.columns, group.index, {width, job.x.rows});
  }
  const Scaling& scaling = job.columns.scaling;
  return advanced(job.columns, group.first_depth, group.first_colwise_scale(scaling, width),
                  scaling.tile.is_tensor() ? group.index : group.index * width);
}

// `rows` and `columns` are the group's. Tokens are cast as if zeros filled their padded size, but
// the rows of that padding are not written: there lie the next group's.
TORCHFP8_INLINE CastTarget target_of(const GroupedQuantizeJob& job, const Group& group,
                                     const Orientation& rows, const Orientation& columns,
                                     float* column_sums = nullptr) {
  const bool is_stack = job.is_stack();
  return {.height = is_stack ? group.rows : group.padded_rows(),
          .width = job.x.columns,
          .rows = rows,
          .columns = columns,
          .block_amax = nullptr,
          .column_sums = column_sums,
          .rows_written = is_stack ? padded(group.rows) : group.rows,
          .columns_pitch = is_stack ? padded(job.x.rows)
                                    : larger(grouped_depth<int64_t>(job.x.rows, job.table.groups),
                                             job.least_depth)};
}

}  // namespace torchfp8
