// Threads and vector instructions for the CPU kernels. Nothing may throw inside a task.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>

#include "common/basics.h"

// Before a loop: its iterations do not depend on each other through memory.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"  // not every such loop can use vectors
#define BARACUDA_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define BARACUDA_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace baracuda::cpu {

// Fewer elements than this are not worth waking a thread for.
constexpr int64_t kTaskElements = 1 << 15;
// The most workers that get scratch of their own, whatever the number of threads.
constexpr int64_t kMaxWorkers = 64;

inline int64_t thread_count() {
  uint32_t count = 1;
  torch_get_num_threads(&count);
  return count;
}

// Calls `body(worker)` once for each worker below `workers`, on PyTorch's thread pool.
template <class Body>
void on_workers(int64_t workers, const Body& body) {
  const ParallelFunc run = [](int64_t begin, int64_t end, void* context) {
    for (int64_t worker = begin; worker < end; ++worker) (*static_cast<Body*>(context))(worker);
  };
  void* context = const_cast<Body*>(&body);
  if (workers <= 1) return run(0, workers, context);
  torch_parallel_for(0, workers, 1, run, context);
}

// Calls `body(begin, end, worker)` on the pieces of [0, count), where an item costs about
// `item_elements`. Workers take pieces as they come free, and `worker` is below `max_workers`.
template <class Body>
void parallel_for(int64_t count, int64_t item_elements, int64_t max_workers, const Body& body) {
  const int64_t least = ceil_div(kTaskElements, std::max<int64_t>(item_elements, 1));
  const int64_t pieces = ceil_div(count, least);
  const int64_t workers = pieces > 1 ? std::min({pieces, max_workers, thread_count()}) : pieces;
  // Long pieces keep workers off each other's pages; several each even out the load.
  const int64_t step = workers > 1 ? std::max(least, count / (8 * workers)) : count;
  std::atomic<int64_t> next{0};
  on_workers(workers, [&](int64_t worker) {
    for (int64_t begin; (begin = next.fetch_add(step, std::memory_order_relaxed)) < count;) {
      body(begin, std::min(begin + step, count), worker);
    }
  });
}

// The same for a `body(begin, end)` that needs no scratch of its own.
template <class Body>
void parallel_for(int64_t count, int64_t item_elements, const Body& body) {
  parallel_for(count, item_elements, INT64_MAX,
               [&](int64_t begin, int64_t end, int64_t) { body(begin, end); });
}

// How many parts of `count` elements are worth a thread each, up to `most`.
inline int64_t parts_for(int64_t count, int64_t most) {
  const int64_t parts = std::min(count / kTaskElements, most);
  return parts > 1 ? std::min(parts, thread_count()) : 1;
}

// Calls `body(part, begin, end)` on `parts` equal parts of [0, count).
template <class Body>
void for_each_part(int64_t count, int64_t parts, const Body& body) {
  if (parts == 1) return body(0, 0, count);
  const int64_t step = ceil_div(count, parts);
  on_workers(parts, [&](int64_t part) {
    body(part, std::min(part * step, count), std::min((part + 1) * step, count));
  });
}

#ifdef __x86_64__
// No FMA, so that both versions of a kernel round alike.
template <class Body>
__attribute__((target("avx2,bmi2"), flatten)) void with_avx2(Body body) {
  body();
}

// Few x86 machines lack AVX2, so their version is kept small, which shortens the build.
template <class Body>
__attribute__((cold, noinline, flatten)) void without_avx2(Body body) {
  body();
}
#endif

// Runs `body()`, with all that it calls compiled for the widest vectors that this CPU has. It
// should capture by value: the compiler must assume that any store may change what is referred to.
template <class Body>
void vectorised(const Body& body) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) return with_avx2(body);
  without_avx2(body);
#else
  body();
#endif
}

// Calls `use(i, read(i))` for each i below `count`, reading a few items before it uses any. The
// reads then need not wait to learn where a scatter's stores go, which many CPUs make them do.
template <class Read, class Use>
BARACUDA_INLINE void read_ahead(int64_t count, const Read& read, const Use& use) {
  constexpr int kBatch = 4;
  int64_t i = 0;
  for (; i + kBatch <= count; i += kBatch) {
    decltype(read(i)) items[kBatch];
    for (int k = 0; k < kBatch; ++k) items[k] = read(i + k);
    for (int k = 0; k < kBatch; ++k) use(i + k, items[k]);
  }
  for (; i < count; ++i) use(i, read(i));
}

// Calls `body` with a typed pointer, so that a hot loop does not test the width of each index.
template <class Void, class Body>
void switch_indices(BasicIndices<Void> indices, const Body& body) {
  constexpr bool kConst = std::is_const_v<Void>;
  using Narrow = std::conditional_t<kConst, const int32_t, int32_t>;
  using Wide = std::conditional_t<kConst, const int64_t, int64_t>;
  if (indices.wide) return body(static_cast<Wide*>(indices.data));
  body(static_cast<Narrow*>(indices.data));
}

}  // namespace baracuda::cpu
