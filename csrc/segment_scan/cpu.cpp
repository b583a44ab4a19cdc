// Running sums on the CPU, in float64. A worker owns whole segments of a slab of columns, so the
// number of threads changes no bit.
#include "primitives/cpu/parallel.h"
#include "segment_scan/kernels.h"

namespace baracuda::cpu {
namespace {

constexpr int64_t kSlab = 64;

// Scans the segments that start in steps [begin, end), in up to kWidth columns from `origin` on.
template <class T, int64_t kWidth>
void scan(const ScanJob job, int64_t origin, int64_t columns, int64_t begin, int64_t end) {
  using Sum = RunningSum<T, double>;
  const Spans& spans = job.spans;
  const auto place = [&](int64_t step) { return job.reverse ? spans.length - 1 - step : step; };
  const auto id_at = [&](int64_t step) { return spans.ids[place(step)]; };
  int64_t step = begin;
  while (step > 0 && step < end && id_at(step) == id_at(step - 1)) ++step;
  while (step < end) {
    const int64_t id = id_at(step);
    const bool is_skipped = !in_range(id, spans.num_segments);
    Sum sums[kWidth] = {};
    for (; step < spans.length && id_at(step) == id; ++step) {
      const int64_t at = origin + spans.row(place(step)) * spans.inner;
      const T* const from = static_cast<const T*>(spans.data) + at;
      T* const to = static_cast<T*>(job.out) + at;
      BARACUDA_INDEPENDENT
      for (int64_t c = 0; c < (kWidth == 1 ? 1 : columns); ++c) {
        const Sum before = sums[c];
        if (!is_skipped) sums[c] += static_cast<Accumulator<T>>(from[c]);
        to[c] = T(static_cast<Accumulator<T>>(job.exclusive ? before : sums[c]));
      }
    }
  }
}

}  // namespace

void segment_cumsum(const ScanJob& job) {
  const Spans& spans = job.spans;
  const int64_t slabs = ceil_div(spans.inner, kSlab), width = std::min(spans.inner, kSlab);
  switch_number(spans.dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(spans.outer * slabs * spans.length, width, [&](int64_t begin, int64_t end) {
      for (int64_t strip = begin / spans.length; strip * spans.length < end; ++strip) {
        const int64_t column = strip % slabs * kSlab, start = strip * spans.length;
        (width == 1 ? scan<T, 1>
                    : scan<T, kSlab>)(job, strip / slabs * spans.length * spans.inner + column,
                                      std::min(width, spans.inner - column),
                                      std::max<int64_t>(begin - start, 0),
                                      std::min(end - start, spans.length));
      }
    });
  });
}

}  // namespace baracuda::cpu
