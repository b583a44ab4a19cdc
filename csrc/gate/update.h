// Folds rows into a table by their ids, which is what every scatter comes down to.
#pragma once

#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/where.h>

#include "arguments.h"
#include "settings.h"

namespace baracuda::gate {

enum class Fold { kSum, kMean, kMax, kMin };

struct Update {
  Fold fold = Fold::kSum;
  bool include_self = true;
  double alpha = 1;
  bool wraps = false;    // a negative id counts from the end
  bool repeats = false;  // PyTorch's GPU kernel is deterministic, as its CPU kernels are

  bool is_extremum() const { return fold == Fold::kMax || fold == Fold::kMin; }
};

// How many ids name each row of `dst`, shaped to broadcast against it.
inline Tensor count_ids(const Tensor& dst, int64_t dim, const Tensor& ids) {
  const at::ScalarType type = native::needs_int64(ids.numel()) ? at::kLong : at::kInt;
  const Tensor counts = ids.new_zeros({dst.size(dim)}, type);
  native::add(counts, 0, ids, counts.new_ones({ids.numel()}), 1, false, false);
  at::DimVector shape(dst.dim() - dim, 1);
  shape[0] = dst.size(dim);
  return counts.view(shape);
}

// Counts as floats that hold them, which 16-bit ones would not. No rows count as one.
inline Tensor divisors(const Tensor& counts, const Tensor& dst) {
  return counts.clamp_min(1).to(c10::promoteTypes(dst.scalar_type(), at::kFloat));
}

// How many rows a sum into a table of this shape may take at once, so that its workspace stays
// within our share of memory, as that of narrow rows may not. 0 if no number will do.
inline int64_t rows_in_turn(const Tensor& like, at::IntArrayRef shape, int64_t dim,
                            const Tensor& ids, const Update& how) {
  constexpr int64_t kMinBytes = 1 << 18;  // Below, the workspace fits and asking costs time.
  const int64_t count = ids.numel(), size = shape[dim];
  // PyTorch's GPU kernels that repeat sort the ids, and take more than ours.
  if (sums_must_repeat() || (how.repeats && like.is_cuda())) return count;
  const int64_t outer = c10::multiply_integers(shape.slice(0, dim));
  const int64_t inner = c10::multiply_integers(shape.slice(dim + 1));
  const int64_t bytes = outer * inner * (size + count) * like.element_size() + ids.nbytes();
  if (bytes < kMinBytes) return count;
  // Each turn would round 16-bit sums again, and on a GPU repeat all the launches.
  const int64_t most_turns = like.is_cuda() || like.element_size() < 4 ? 1 : 8;
  for (int64_t turns = 1; turns <= most_turns; ++turns) {
    const int64_t rows = (count + turns - 1) / turns;
    if (native::add_workspace(like, {outer, rows, inner, size}) <= spare_bytes(bytes)) return rows;
  }
  return 0;
}

inline void add_in_turns(const Tensor& dst, int64_t dim, const Tensor& ids, const Tensor& src,
                         const Update& how) {
  const auto real = [](const Tensor& x) { return x.is_complex() ? at::view_as_real(x) : x; };
  const bool repeats = how.repeats || !dst.is_cuda() || sums_must_repeat();
  const auto add = [&](const Tensor& some_ids, const Tensor& rows) {
    native::add(real(dst), dim, some_ids, real(rows), how.alpha, repeats, how.wraps);
  };
  const int64_t step = dst.is_cuda() ? 0 : rows_in_turn(dst, dst.sizes(), dim, ids, how);
  if (step == 0 || step == ids.numel()) return add(ids, src);
  for (int64_t start = 0; start < ids.numel(); start += step) {
    try {
      add(ids.slice(0, start, start + step), src.slice(dim, start, start + step));
    } catch (const std::exception& error) {
      if (start == 0 || !is_out_of_memory(error)) throw;
      throw OutOfMemoryMidway(error.what());
    }
  }
}

// Works in `dst` itself, since a table may be far larger than the rows that go into it.
inline void add_rows(const Tensor& dst, int64_t dim, const Tensor& ids, const Tensor& src,
                     const Update& how) {
  const bool averages = how.fold == Fold::kMean;
  const bool clears_by_counts = !how.include_self && (averages || ids.numel() > dst.size(dim));
  const Tensor counts = averages || clears_by_counts ? count_ids(dst, dim, ids) : Tensor();
  const Tensor divisor = averages ? divisors(counts.add(int{how.include_self}), dst) : Tensor();
  if (clears_by_counts) {
    dst.masked_fill_(counts.gt(0), 0);
  } else if (!how.include_self) {
    dst.index_fill_(dim, ids.to(at::kLong), 0);
  }
  add_in_turns(dst, dim, ids, src, how);
  if (averages) dst.div_(divisor);
}

// Whether counting the ids costs less than writing positions, to tell which rows they name.
inline bool counts_named_rows(const Tensor& dst, int64_t dim, const Tensor& src) {
  constexpr int64_t kMinColumns = 4;  // so that the counts take little memory beside the table
  return dst.numel() > src.size(dim) && dst.numel() >= kMinColumns * dst.size(dim);
}

// Our extrema come in a table of their own. To bound that memory, they are found for a slab of the
// last dim at a time. Returns its width, or 0 if none is narrow enough.
inline int64_t slab_width(const Tensor& dst, int64_t dim, const Tensor& src) {
  constexpr int64_t kStep = 32;  // elements, so that a slab's rows fill whole sectors
  const bool counts = counts_named_rows(dst, dim, src);
  const int64_t width = dst.size(-1);
  const int64_t cell_bytes = dst.element_size() + (counts ? 0 : sizeof(int64_t) + sizeof(bool));
  const int64_t spare = spare_bytes(dst.nbytes() + src.nbytes()) - (counts ? dst.size(dim) : 0);
  const int64_t room = std::max<int64_t>(spare, 0) / (dst.numel() / width * cell_bytes);
  if (room >= width) return width;
  return dim == dst.dim() - 1 ? 0 : room / kStep * kStep;
}

inline bool takes_more_memory(const Tensor& dst, int64_t dim, const Tensor& ids, const Tensor& src,
                              const Update& how) {
  if (how.is_extremum()) return slab_width(dst, dim, src) == 0;
  return rows_in_turn(dst, dst.sizes(), dim, ids, how) == 0;
}

// Only the values: PyTorch's formula still shares the gradient among tied extrema.
inline void keep_extrema(const Tensor& dst, int64_t dim, const Tensor& ids, const Tensor& src,
                         const Update& how) {
  const bool largest = how.fold == Fold::kMax;
  const int64_t size = dst.size(dim), width = slab_width(dst, dim, src);
  const bool counts = counts_named_rows(dst, dim, src);
  const Tensor named = counts ? count_ids(dst, dim, ids).gt(0) : Tensor();
  const Tensor grouping = native::group(ids, size);
  for (int64_t start = 0; start < dst.size(-1); start += width) {
    Tensor slab = dst.slice(-1, start, start + width);
    const Tensor rows = width == dst.size(-1) ? src : src.slice(-1, start, start + width);
    auto [values, positions] =
        counts ? Pair{native::extreme_values(largest, rows, ids, size, dim, grouping), Tensor()}
               : native::extremum(largest, rows, ids, size, dim, grouping);
    if (how.include_self) (largest ? at::maximum_out : at::minimum_out)(values, values, slab);
    at::where_out(slab, counts ? named : positions.ge(0), values, slab);
  }
}

// `ids` is 1-D, with an id for each row of `src`.
inline void update_rows(const Tensor& dst, int64_t dim, const Tensor& ids, const Tensor& src,
                        const Update& how) {
  // As when both are columns of one matrix.
  const auto apart = [&](const Tensor& read) { return lie_apart(dst, read) ? read : read.clone(); };
  (how.is_extremum() ? keep_extrema : add_rows)(dst, dim, apart(ids), apart(src), how);
}

// `places` gives each element of `src` its position in `dst`, as if that were flat.
inline void update_elements(const Tensor& dst, const Tensor& places, const Tensor& src,
                            const Update& how) {
  const Tensor packed = dst.contiguous();
  update_rows(packed.view(-1), 0, places.reshape(-1), src.reshape(-1), how);
  if (!packed.is_same(dst)) dst.copy_(packed);
}

}  // namespace baracuda::gate
