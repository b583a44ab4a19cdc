// Ids that name rows of a table, and what becomes of one that is out of range.
#pragma once

#include <cassert>

#include "common/basics.h"

namespace baracuda {

enum class IdRule {
  kSkip,
  kStrict,  // an error, as in torch.index_select
  kWrap,    // the same, but -1 is the last row, as in x[ids]
};

struct Ids : Indices {
  IdRule rule = IdRule::kSkip;

  // The row that `id` names among `size`, or -1 if it is to be skipped.
  BARACUDA_INLINE int64_t resolve(int64_t id, int64_t size) const {
    if (in_range(id, size)) return id;
    if (rule == IdRule::kSkip) return -1;
    const bool id_is_in_range = rule == IdRule::kWrap && id < 0 && id >= -size;
    assert(id_is_in_range);
    return id_is_in_range ? id + size : -1;
  }

  // The same in two steps without a branch, which would make a batch of loads wait for each other:
  // skip an id that is out of range once wrapped, and then tell check() whether there was one.
  BARACUDA_INLINE int64_t wrapped(int64_t id, int64_t size) const {
    return rule == IdRule::kWrap ? id + (id >> 63 & size) : id;
  }
  BARACUDA_INLINE void check(bool strays) const { resolve(strays, 1); }

  BARACUDA_INLINE Ids from(int64_t i) const { return {Indices::from(i), rule}; }
};

}  // namespace baracuda
