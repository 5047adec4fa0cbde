// The bytes that carry one orientation of a quantized matrix from its shards to every rank.
//
// A payload is a rank's unpadded FP8 data, then the scales of the tiles that it alone holds. Scales
// of tiles that ranks share do not travel: every rank derives them from the reduced amax.
#include <ATen/ops/constant_pad_nd.h>

#include "core/recipe.h"
#include "ops/kernels/operators.h"
#include "ops/support/dispatch.h"

namespace torchfp8::ops {
namespace {

// The bytes of a rank's data or scales, with the divided dimension in the middle.
struct Piece {
  SymInt before;
  SymInt own;
  SymInt after;

  SymInt size() const { return before * own * after; }

  // From [ranks, size()] to [before, length, after].
  Tensor joined(const Tensor& of_ranks, const SymInt& length) const {
    const SymInt ranks = of_ranks.sym_size(0);
    return of_ranks.reshape_symint({ranks, before, own, after})
        .transpose(0, 1)
        .reshape_symint({before, ranks * own, after})
        .slice_symint(1, 0, length);
  }
};

// A matrix whose rows are `outer` runs of `length`. A rank has `chunk` rows of each run, with zeros
// for any that it lacks. The cast is of the matrix, or of its transpose.
class Payload {
 public:
  Payload(c10::SymIntArrayRef sharding, std::string_view scaling, bool transposed)
      : scaling_(parse_scaling(scaling)), transposed_(transposed) {
    TORCH_CHECK_VALUE(sharding.size() == 5, "sharding is ", sharding,
                      ". Pass outer, length, chunk, ranks and width.");
    std::tie(outer_, length_, chunk_, ranks_, width_) =
        std::tie(sharding[0], sharding[1], sharding[2], sharding[3], sharding[4]);
  }

  std::vector<Tensor> encode(const Tensor& data, const OptionalTensor& scale) const {
    std::vector pieces{unpadded(data, chunk_).contiguous().view(-1)};
    if (is_given(scale)) {
      const auto [lines, depth] = extent(chunk_);
      const Tensor grid = dispatch<unpack_scale>("torchfp8::_unpack_scale", *scale,
                                                 to_text(scaling_), lines, depth);
      pieces.push_back(grid.view(-1).view(at::kByte));
    }
    return pieces;
  }

  Tensor cut(const Tensor& whole, const SymInt& rank) const {
    const Piece piece = data_piece();
    const Tensor runs =
        unpadded(whole, length_).reshape_symint({piece.before, length_, piece.after});
    return at::constant_pad_nd_symint(runs, {0, 0, 0, (chunk_ * ranks_) - length_})
        .narrow_symint(1, rank * chunk_, chunk_)
        .reshape(-1);
  }

  std::tuple<Tensor, Tensor> decode(const Tensor& payloads, const OptionalTensor& scale) const {
    const auto [lines, depth] = extent(length_);
    const Piece data = data_piece();
    const Tensor codes = data.joined(payloads.narrow_symint(1, 0, data.size()), length_)
                             .reshape_symint({lines, depth});
    const Tensor in_layout = pad_codes(codes).contiguous();
    if (is_given(scale)) {
      return {in_layout, *scale};
    }
    const Piece scales = scale_piece();
    // The copy is aligned for a view as floats.
    Tensor grid =
        scales
            .joined(payloads.narrow_symint(1, data.size(), scales.size()), length_ / rows_in_tile())
            .reshape(-1)
            .clone(at::MemoryFormat::Contiguous);
    grid = (scaling_.is_mx() ? grid : grid.view(at::kFloat))
               .view_symint({tile_count(lines, scaling_.tile.rows),
                             tile_count(depth, scaling_.tile.columns)});
    return {in_layout, dispatch<pack_scale>("torchfp8::_pack_scale", grid, to_text(scaling_))};
  }

 private:
  // The cast's lines and depth, with `rows` of each run.
  std::pair<SymInt, SymInt> extent(const SymInt& rows) const {
    return transposed_ ? std::pair(width_, outer_ * rows) : std::pair(outer_ * rows, width_);
  }

  Tensor unpadded(const Tensor& data, const SymInt& rows) const {
    const auto [lines, depth] = extent(rows);
    return data.view(at::kByte).narrow_symint(0, 0, lines).narrow_symint(1, 0, depth);
  }

  int rows_in_tile() const {
    const int rows = transposed_ ? scaling_.tile.columns : scaling_.tile.rows;
    TORCH_CHECK_VALUE(rows > 0, "the ranks share the tiles of ", to_text(scaling_),
                      ". Pass their scale.");
    return rows;
  }

  Piece data_piece() const {
    return transposed_ ? Piece{width_ * outer_, chunk_, 1} : Piece{outer_, chunk_, width_};
  }

  Piece scale_piece() const {
    const SymInt tiles = chunk_ / rows_in_tile();
    const SymInt across =
        tile_count(width_, transposed_ ? scaling_.tile.rows : scaling_.tile.columns);
    const int bytes = scaling_.is_mx() ? 1 : 4;
    return transposed_ ? Piece{across * outer_, tiles, bytes}
                       : Piece{outer_, tiles, across * bytes};
  }

  Scaling scaling_;
  bool transposed_;
  SymInt outer_, length_, chunk_, ranks_, width_;
};

// The flat pieces of a rank's payload, from its own cast. `scale` is given if it travels.
std::vector<Tensor> to_payload(const Tensor& data, const OptionalTensor& scale,
                               c10::SymIntArrayRef sharding, std::string_view scaling,
                               bool transposed) {
  return Payload(sharding, scaling, transposed).encode(data, scale);
}

// A rank's payload, without scales, from a cast at the whole matrix's size.
// NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher passes a SymInt by value.
Tensor cut_payload(const Tensor& data, SymInt rank, c10::SymIntArrayRef sharding,
                   std::string_view scaling, bool transposed) {
  return Payload(sharding, scaling, transposed).cut(data, rank);
}

// The whole cast, from a row of bytes for each rank. `scale` is given unless it has travelled.
std::tuple<Tensor, Tensor> from_payloads(const Tensor& payloads, const OptionalTensor& scale,
                                         c10::SymIntArrayRef sharding, std::string_view scaling,
                                         bool transposed) {
  return Payload(sharding, scaling, transposed).decode(payloads, scale);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchfp8, library) {
  define_composite(
      library,
      "_to_payload(Tensor(a -> *) data, Tensor? scale, SymInt[] sharding, str scaling, "
      "bool transposed) -> Tensor(a)[]",
      TORCH_FN(to_payload));
  define_composite(library,
                   "_cut_payload(Tensor data, SymInt rank, SymInt[] sharding, str scaling, "
                   "bool transposed) -> Tensor",
                   TORCH_FN(cut_payload));
  define_composite(library,
                   "_from_payloads(Tensor(a) payloads, Tensor(b)? scale, SymInt[] sharding, "
                   "str scaling, bool transposed) -> (Tensor(a), Tensor(b))",
                   TORCH_FN(from_payloads));
}

}  // namespace torchfp8::ops
