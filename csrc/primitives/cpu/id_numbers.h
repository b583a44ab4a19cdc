// Numbers the distinct ids among a few rows, so that a large table need not be visited whole.
#pragma once

#include <algorithm>

#include "common/basics.h"
#include "common/workspace.h"

namespace baracuda::cpu {

// One of 2^bits places. Consecutive ids spread evenly.
inline int64_t hash_id(int64_t id, int bits) {
  return static_cast<uint64_t>(id) * 0x9e3779b97f4a7c15 >> (64 - bits);
}

class IdNumbers {
 public:
  IdNumbers(Workspace& workspace, int64_t max_rows)
      : numbers(workspace.take<int64_t>(max_rows)),
        ids(workspace.take<int64_t>(max_rows)),
        bits_(ceil_log2(2 * max_rows + 2)),
        slots_(workspace.take<int64_t>(max_rows ? int64_t{1} << bits_ : 0)) {}

  // Fills `numbers` and `ids`, in order of first appearance, and returns how many ids there are.
  int64_t assign(Indices list, int64_t rows, int64_t segments) const {
    const int64_t mask = (int64_t{1} << bits_) - 1;
    std::fill_n(slots_, mask + 1, -1);
    int64_t count = 0;
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t id = list[row];
      numbers[row] = -1;
      if (!in_range(id, segments)) continue;
      int64_t slot = hash_id(id, bits_);
      while (slots_[slot] >= 0 && ids[slots_[slot]] != id) slot = (slot + 1) & mask;
      if (slots_[slot] < 0) ids[slots_[slot] = count++] = id;
      numbers[row] = slots_[slot];
    }
    return count;
  }

  int64_t* const numbers;  // of each row's id; -1 for a skipped row
  int64_t* const ids;      // of each number

 private:
  const int bits_;
  int64_t* const slots_;
};

}  // namespace baracuda::cpu
