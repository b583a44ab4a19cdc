// Threads take tiles, and one then joins the segments that cross from tile to tile.
#include "offset_sum/plan.h"
#include "primitives/cpu/parallel.h"

namespace baracuda::cpu {
namespace {

constexpr int64_t kMinColumnsInVectors = 8;

// Calls use(column, sum) for each column of `count` rows. `sums` is scratch.
template <class T, class Use>
BARACUDA_INLINE void sum_rows(const T* rows, int64_t count, int64_t columns, LongSum<T>* sums,
                              const Use& use) {
  const auto plus = [](LongSum<T> sum, T value) {
    return add<LongSum<T>>(sum, static_cast<Accumulator<T>>(value));
  };
  if (columns < kMinColumnsInVectors) {
    for (int64_t c = 0; c < columns; ++c) {
      LongSum<T> even = 0, odd = 0;  // so that an addition need not wait for the one before
      int64_t r = 0;
      for (; r + 1 < count; r += 2)
        even = plus(even, rows[r * columns + c]), odd = plus(odd, rows[(r + 1) * columns + c]);
      use(c, add(r < count ? plus(even, rows[r * columns + c]) : even, odd));
    }
    return;
  }
  std::fill_n(sums, columns, 0);
  for (int64_t r = 0; r < count; ++r) {
    BARACUDA_INDEPENDENT
    for (int64_t c = 0; c < columns; ++c) sums[c] = plus(sums[c], rows[r * columns + c]);
  }
  BARACUDA_INDEPENDENT
  for (int64_t c = 0; c < columns; ++c) use(c, sums[c]);
}

// It never falls as the step rises, so each stop belongs to one tile even if the offsets do fall.
int64_t stops_before(const OffsetPath& path, int64_t step) {
  int64_t low = 0;
  for (int64_t high = path.stops(); low < high;) {
    const int64_t middle = (low + high) / 2;
    if (path.step_of(middle) < step) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

template <class T>
BARACUDA_INLINE void sum_tile(const OffsetSumJob& job, const OffsetTiles& tiles, int64_t tile) {
  const OffsetPath path{job.runs};
  const int64_t columns = path.shape.inner, begin = tile * tiles.steps, end = begin + tiles.steps;
  LongSum<T>* const head = static_cast<LongSum<T>*>(tiles.heads) + tile * columns;
  LongSum<T>* const tail = static_cast<LongSum<T>*>(tiles.tails) + tile * columns;
  int64_t stop = stops_before(path, begin), row = std::clamp<int64_t>(begin - stop, 0, path.rows());
  const auto sum_up_to = [&](int64_t step, const auto& use) {
    const int64_t count = std::clamp(std::min(step, end) - stop, row, path.rows()) - row;
    sum_rows(static_cast<const T*>(job.data) + row * columns,
             path.skips_rows_before(stop) ? 0 : count, columns, tail,
             [&](int64_t c, LongSum<T> sum) { use(c, sum, count); });
    row += count;
  };
  int64_t first_stop = -1;
  for (const int64_t last = stops_before(path, end); stop < last; ++stop) {
    const int64_t step = path.step_of(stop), segment = path.segment_of(stop);
    if (first_stop < 0) {
      first_stop = stop;
      sum_up_to(step, [&](int64_t c, LongSum<T> sum, int64_t) { head[c] = sum; });
    } else if (segment < 0) {
      sum_up_to(step, [](int64_t, LongSum<T>, int64_t) {});
    } else {
      T* const out = static_cast<T*>(job.out) + segment * columns;
      sum_up_to(step, [&](int64_t c, LongSum<T> sum, int64_t rows) {
        out[c] = job.finish<T>(sum, rows);
      });
    }
  }
  sum_up_to(end, [&](int64_t c, LongSum<T> sum, int64_t) { tail[c] = sum; });
  tiles.first_stops[tile] = first_stop;
}

// Each tile's tail becomes the sum of its segment so far.
template <class T>
void join_tiles(const OffsetSumJob& job, const OffsetTiles& tiles) {
  const OffsetPath path{job.runs};
  const int64_t columns = path.shape.inner;
  for (int64_t tile = 0; tile < tiles.count; ++tile) {
    const LongSum<T>* const head = static_cast<LongSum<T>*>(tiles.heads) + tile * columns;
    LongSum<T>* const tail = static_cast<LongSum<T>*>(tiles.tails) + tile * columns;
    const auto earlier = [&](int64_t c) { return tile > 0 ? tail[c - columns] : 0; };
    const int64_t stop = tiles.first_stops[tile];
    if (stop < 0) {
      for (int64_t c = 0; c < columns; ++c) tail[c] = add(earlier(c), tail[c]);
    } else if (path.segment_of(stop) >= 0) {
      T* const out = static_cast<T*>(job.out) + path.segment_of(stop) * columns;
      const int64_t rows = path.step_of(stop) - path.step_of(stop - 1) - 1;
      for (int64_t c = 0; c < columns; ++c) out[c] = job.finish<T>(add(earlier(c), head[c]), rows);
    }
  }
}

}  // namespace

void offset_sum(const OffsetSumJob& job, void* scratch) {
  Workspace workspace(scratch);
  const OffsetTiles tiles(workspace, {job.runs});
  switch_number(job.runs.shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(tiles.count, tiles.steps * job.runs.shape.inner, [&](int64_t begin, int64_t end) {
      vectorised([=] {
        for (int64_t tile = begin; tile < end; ++tile) sum_tile<T>(job, tiles, tile);
      });
    });
    join_tiles<T>(job, tiles);
  });
}

}  // namespace baracuda::cpu
