// How a finished segment reaches the output, for every kernel of both devices.
#pragma once

#include "segment/reduction.h"

#ifdef __CUDACC__
#define BARACUDA_IN_KERNEL __device__ __forceinline__
#else
#define BARACUDA_IN_KERNEL BARACUDA_INLINE
#endif

namespace baracuda {

// An `Access` handles a few elements of a row, the ith of which is item(i):
//   store(first, item)   add(first, item)
template <class T, class R>
struct Writer {
  using Reducer = R;
  using Stored = std::conditional_t<R::kNormalises, decltype(R{}.finish({})), T>;

  // A reduction that normalises has its table of scales as `args.out`.
  Writer(const ReduceProblem& p, const ReduceArgs& args)
      : table(args.out), positions(args.positions), ending(p.ending) {
    reducer.configure(args);
  }

  BARACUDA_IN_KERNEL bool adds() const {
    return ending == Ending::kAdd || ending == Ending::kAddWidened;
  }

  // Makes segment `count` the first.
  void skip_segments(int64_t count) {
    const int64_t size = ending == Ending::kAddWidened ? sizeof(float) : sizeof(Stored);
    table.data = static_cast<char*>(table.data) + count * table.row_stride * size;
  }

  // Calls body(sums) with the output as its own type, if it is added to.
  template <class Body>
  BARACUDA_IN_KERNEL void with_sums(const Body& body) const {
    if (!adds()) return;
    if constexpr (kIsHalf<T>) {
      if (ending == Ending::kAddWidened) return body(static_cast<float*>(table.data));
    }
    body(static_cast<Stored*>(table.data));
  }

  // Calls body(write), where write(offset, state, rows) finishes state(i) at offset + i. The ending
  // is thus chosen outside the loops in `body`.
  template <class Access, class Body>
  BARACUDA_IN_KERNEL void with_write(const Body& body, Access access = {}) const {
    Stored* const out = static_cast<Stored*>(table.data);
    if constexpr (R::kAtomics == Atomics::kAdd) {
      if (adds()) {
        return with_sums([&](auto* sums) {
          body([=](int64_t at, const auto& sum, int64_t) { access.add(sums + at, sum); });
        });
      }
      if constexpr (!std::is_integral_v<T>) {
        if (ending == Ending::kAverage) {
          return body([=](int64_t at, const auto& sum, int64_t rows) {
            access.store(out + at, [&](int i) { return average(sum(i), rows); });
          });
        }
      }
    }
    body([=, rows = positions, own = reducer](int64_t at, const auto& state, int64_t) {
      access.store(out + at, [&](int i) { return own.finish(state(i)); });
      if constexpr (R::kHasRow) {
        if (rows) access.store(rows + at, [&](int i) { return state(i).row; });
      }
    });
  }

  R reducer;
  Matrix table;
  int64_t* positions;
  Ending ending;
};

}  // namespace baracuda
