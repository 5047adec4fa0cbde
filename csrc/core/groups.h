// Rows that are divided among experts, and where each group's casts lie.
//
// Note [Groups]
// Each group is cast as a matrix of its own, so no scale spans two. A stack of weights simply gives
// a stack of casts. For tokens, only the device knows the groups' sizes, so buffers have the size
// that any offsets need, and what no group uses stays unwritten. The layouts are those of
// aten::_scaled_grouped_mm:
//
//   rowwise data     Rows stay where they are, so a product's rows need no gathering.
//   colwise data     Groups lie side by side, each padded with zeros to a multiple of 32. An idle
//                    one is 32 zeros, because that GEMM leaves an empty product unwritten.
//   scales           One for each token, or else each group's in the dense layout, in turn.
#pragma once

#include "core/layout.h"

namespace torchfp8 {

// The GEMM needs 16, and an MX tile must not span two groups.
constexpr int kGroupPadding = 32;

// The most bands of 128 rows that groups can take, an idle one counting as one.
template <class Int>
TORCHFP8_INLINE constexpr Int most_bands(const Int& rows, const Int& groups) {
  return (rows / kBlock) + groups;
}

// The rows of rowwise data: a view of any group's padded size stays inside.
template <class Int>
TORCHFP8_INLINE constexpr Int grouped_lines(const Int& rows) {
  return round_up(rows, kGroupPadding) + kGroupPadding;
}

// The row length of colwise data.
template <class Int>
TORCHFP8_INLINE constexpr Int grouped_depth(const Int& rows, const Int& groups) {
  return round_up(rows, kGroupPadding) + (groups * kGroupPadding);
}

// One group of tokens. Each `first_` is the sum over the groups before it.
struct Group {
  int32_t index;
  int32_t rows;
  int32_t first_row;
  int32_t first_depth;     // In colwise data.
  int32_t first_band;      // Where an idle group takes one,
  int32_t first_row_band;  // and where it takes none.

  TORCHFP8_INLINE int32_t padded_rows() const {
    return larger(round_up(rows, kGroupPadding), int32_t{kGroupPadding});
  }
  // The position of its first scale in a cast of tokens that are `width` wide.
  TORCHFP8_INLINE int64_t first_rowwise_scale(const Scaling& scaling, int64_t width) const {
    if (scaling.tile.spans_axis()) {
      return scaling.tile.is_tensor() ? index : first_row;
    }
    return first_row_band * scale_count<int64_t>(scaling, kBlock, width);
  }
  TORCHFP8_INLINE int64_t first_colwise_scale(const Scaling& scaling, int64_t width) const {
    return (scaling.tile.spans_axis() ? index : first_band) *
           scale_count<int64_t>(scaling, width, kBlock);
  }
};

template <class Int>
constexpr Int rowwise_scale_count(const Scaling& scaling, const Int& rows, const Int& groups,
                                  const Int& width) {
  if (scaling.tile.spans_axis()) {
    return scaling.tile.is_tensor() ? groups : grouped_lines(rows);
  }
  return most_bands(rows, groups) * scale_count(scaling, Int(kBlock), width);
}

template <class Int>
constexpr Int colwise_scale_count(const Scaling& scaling, const Int& rows, const Int& groups,
                                  const Int& width) {
  return (scaling.tile.spans_axis() ? groups : most_bands(rows, groups)) *
         scale_count(scaling, width, Int(kBlock));
}

// A table has these lists of `groups` + 1 running sums, then the fault, then each band's group.
// Every kernel reads the table and never the offsets, so bad ones cannot lead it out of bounds.
enum GroupSum : uint8_t { kRowSum, kDepthSum, kBandSum, kRowBandSum, kGroupSums };

template <class Int>
TORCHFP8_INLINE constexpr Int group_table_size(const Int& rows, const Int& groups) {
  return ((groups + 1) * int{kGroupSums}) + 1 + most_bands(rows, groups);
}

constexpr int32_t kNoGroup = -1;

template <class Word>
struct GroupTable {
  Word* words;
  int32_t groups;

  TORCHFP8_INLINE Word* sums(GroupSum which) const {
    return words + (int64_t{which} * (groups + 1));
  }
  // The first group whose offset falls or passes the last row, or kNoGroup.
  TORCHFP8_INLINE Word& fault() const { return *sums(kGroupSums); }
  // kNoGroup for a band that these offsets leave over.
  TORCHFP8_INLINE Word& group_of(int64_t band) const { return sums(kGroupSums)[1 + band]; }

  TORCHFP8_INLINE Group operator[](int32_t index) const {
    return {.index = index,
            .rows = static_cast<int32_t>(int64_t{sums(kRowSum)[index + 1]} - sums(kRowSum)[index]),
            .first_row = sums(kRowSum)[index],
            .first_depth = sums(kDepthSum)[index],
            .first_band = sums(kBandSum)[index],
            .first_row_band = sums(kRowBandSum)[index]};
  }
};

// There is a group at least, and grouped_depth() fits 32 bits.
struct GroupTableJob {
  const int32_t* offsets;  // Each group's end.
  int32_t rows;
  GroupTable<int32_t> table;
};

// The first step of filling a table. A bad offset is moved to the nearest good one.
TORCHFP8_INLINE void sum_groups(const GroupTableJob& job) {
  const GroupTable<int32_t>& table = job.table;
  int32_t fault = kNoGroup;
  for (Group group{};; ++group.index) {
    table.sums(kRowSum)[group.index] = group.first_row;
    table.sums(kDepthSum)[group.index] = group.first_depth;
    table.sums(kBandSum)[group.index] = group.first_band;
    table.sums(kRowBandSum)[group.index] = group.first_row_band;
    if (group.index == table.groups) {
      break;
    }
    const int32_t given = job.offsets[group.index];
    const int32_t end = smaller(larger(given, group.first_row), job.rows);
    fault = fault == kNoGroup && end != given ? group.index : fault;
    group.rows = end - group.first_row;
    group.first_row = end;
    group.first_depth += group.padded_rows();
    group.first_band += ceil_div(group.padded_rows(), kBlock);
    group.first_row_band += ceil_div(group.rows, kBlock);
  }
  table.fault() = fault;
}

// The second step, for each of most_bands().
TORCHFP8_INLINE void assign_band(const GroupTable<int32_t>& table, int32_t band) {
  const int32_t* first_band = table.sums(kBandSum);
  int32_t low = 0;
  for (int32_t high = table.groups; low < high;) {
    const int32_t middle = low + ((high - low) / 2);
    if (first_band[middle + 1] > band) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  table.group_of(band) = low < table.groups ? low : kNoGroup;
}

// Each token's rows, summed in fp32. Matrices are contiguous, aligned to 16 bytes, and not empty.
struct SumRowsJob {
  const void* rows;  // [tokens * choices, width]
  void* sums;        // [tokens, width]
  Dtype dtype;
  const int64_t* rows_of_token;  // [tokens, choices]
  int64_t tokens;
  int64_t choices;
  int64_t width;

  // A spoiled entry gives the nearest row, since the host cannot check those on a GPU.
  TORCHFP8_INLINE int64_t row_of(int64_t token, int64_t choice) const {
    const int64_t given = rows_of_token[(token * choices) + choice];
    return smaller(larger<int64_t>(given, 0), (tokens * choices) - 1);
  }
};

// A grouped GEMM leaves the rows past the last group unwritten, and this clears them. After a fault
// it fills all rows with NaN, since the host has not seen the offsets and cannot raise.
struct SpareRowsJob {
  GroupTable<const int32_t> table;
  uint16_t* values;  // bf16, aligned to 16 bytes, and not empty.
  int64_t rows;
  int64_t width;  // A multiple of 8.

  TORCHFP8_INLINE bool is_faulty() const { return table.fault() != kNoGroup; }
  TORCHFP8_INLINE int64_t first_element() const {
    return is_faulty()
               ? 0
               : smaller<int64_t>(larger(table.sums(kRowSum)[table.groups], 0), rows) * width;
  }
  TORCHFP8_INLINE uint16_t filling() const { return is_faulty() ? kNanBits >> 16U : 0; }
};

}  // namespace torchfp8
