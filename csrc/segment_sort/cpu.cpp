// Sorting inside segments on the CPU. A worker owns a segment's column; all threads share a long
// one.
#include "primitives/cpu/radix.h"
#include "segment_sort/kernels.h"
#include "select/kernels.h"

namespace baracuda::cpu {
namespace {

constexpr int64_t kMaxOwned = RadixSorterTuning::kCacheLength;

struct SpanBuffers {
  SpanBuffers(Workspace& workspace, int64_t length, DType dtype, bool threaded)
      : values(workspace.take(length * size_of(dtype))),
        words(workspace.take<uint64_t>(length)),
        radix(workspace, length, threaded) {}

  void* values;  // the span's, made contiguous
  uint64_t* words;
  RadixScratch radix;
};

struct Sharing {
  explicit Sharing(const Spans& spans)
      : longest(spans.longest()),
        owned(std::min(longest, kMaxOwned)),
        worker_bytes(bytes_for<SpanBuffers>(owned, spans.dtype, false)),
        workers(std::clamp<int64_t>(spans.elements() / std::max(owned, kTaskElements), 1,
                                    kMaxWorkers)) {}

  int64_t longest, owned, worker_bytes, workers;
};

template <class Bits>
void sort_span(const SegmentSortJob& job, int64_t line, const Span& span,
               const SpanBuffers& buffers) {
  const Spans& spans = job.spans;
  const Bits* const data = static_cast<const Bits*>(spans.data) + spans.origin(line);
  Bits* const values = static_cast<Bits*>(buffers.values);
  const int64_t parts = parts_for(span.length, buffers.radix.max_parts);
  for_each_part(span.length, parts, [&](int64_t, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) values[i] = data[spans.row(span.start + i) * spans.inner];
  });
  const KeyOrder<Bits> order(spans.dtype, job.descending);
  const Packing packing = RadixSorter(buffers.radix, [=](int64_t i) {
                            return order.encode(values[i]);
                          }).sort(buffers.words, span.length);
  const int64_t origin = job.line_origin(line) + job.span_offset(span.segment, span.start);
  for_each_part(span.length, parts, [&](int64_t, int64_t begin, int64_t end) {
    for (int64_t rank = begin; rank < end; ++rank) {
      const int64_t position = packing.position(buffers.words[rank]);
      job.out.put(origin, rank, values[position], spans.row(span.start + position));
    }
  });
}

template <class Bits>
void sort_segments(const SegmentSortJob& job, char* scratch) {
  const Spans& spans = job.spans;
  const Sharing sharing(spans);
  const int64_t lines = spans.rows(), segments = spans.num_segments;
  parallel_for(segments * lines, spans.length / std::max<int64_t>(segments, 1), sharing.workers,
               [&](int64_t begin, int64_t end, int64_t worker) {
                 Workspace workspace(scratch + worker * sharing.worker_bytes);
                 const SpanBuffers buffers(workspace, sharing.owned, spans.dtype, false);
                 for (int64_t i = begin; i < end; ++i) {
                   const Span span = spans.span(i / lines);
                   if (span.length > 0 && span.length <= kMaxOwned)
                     sort_span<Bits>(job, i % lines, span, buffers);
                 }
               });
  for (int64_t segment = 0; sharing.longest > kMaxOwned && segment < segments; ++segment) {
    const Span span = spans.span(segment);
    if (span.length <= kMaxOwned) continue;
    Workspace workspace(scratch);
    const SpanBuffers buffers(workspace, span.length, spans.dtype, true);
    for (int64_t line = 0; line < lines; ++line) sort_span<Bits>(job, line, span, buffers);
  }

  const int64_t kept = std::clamp<int64_t>(spans.offsets[segments], 0, spans.length);
  parallel_for(spans.length - kept, lines, [&](int64_t begin, int64_t end) {
    for (int64_t place = kept + begin; place < kept + end; ++place) {
      const int64_t row = spans.row(place);
      for (int64_t line = 0; line < lines; ++line) {
        const int64_t origin = spans.origin(line);
        job.out.put(origin, place, static_cast<const Bits*>(spans.data)[origin + row * spans.inner],
                    row);
      }
    }
  });
}

}  // namespace

size_t segment_sort_workspace(const SegmentSortJob& job) {
  if (!job.is_whole) return select_workspace(job.spans, job.out.picks);
  const Sharing sharing(job.spans);
  return std::max<size_t>(sharing.workers * sharing.worker_bytes,
                          bytes_for<SpanBuffers>(sharing.longest, job.spans.dtype, true));
}

void segment_sort(const SegmentSortJob& job, void* workspace) {
  if (!job.is_whole) return select(job.spans, job.out, job.descending, workspace);
  switch_bits(size_of(job.spans.dtype), [&](auto zero) {
    sort_segments<decltype(zero)>(job, static_cast<char*>(workspace));
  });
}

}  // namespace baracuda::cpu
