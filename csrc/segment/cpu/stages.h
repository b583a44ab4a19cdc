// What the CPU's variants share.
#pragma once

#include "segment/cpu/plan.h"
#include "segment/writer.h"

namespace baracuda::cpu {

// A Writer's access to one element.
struct OneElement {
  template <class Out, class Item>
  BARACUDA_INLINE static void store(Out* out, const Item& item) {
    *out = static_cast<Out>(item(0));
  }

  template <class Out, class Item>
  BARACUDA_INLINE static void add(Out* out, const Item& item) {
    *out = static_cast<Out>(
        baracuda::add<decltype(item(0))>(static_cast<Accumulator<Out>>(*out), item(0)));
  }
};

// Calls `merge(left, right)` so that item 0 gathers all `count` items, in order, as a tree.
template <class Merge>
void for_each_pair(int64_t count, const Merge& merge) {
  for (int64_t step = 1; step < count; step *= 2) {
    for (int64_t left = 0; left + step < count; left += 2 * step) merge(left, left + step);
  }
}

}  // namespace baracuda::cpu
