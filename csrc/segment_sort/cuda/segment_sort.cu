// The steps of a sort or a selection inside segments, and the small kernels between them.
#include "common/launch.cuh"
#include "fill/kernels.h"
#include "segment_sort/plan.h"

namespace baracuda::gpu {
namespace {

using Tuning = SegmentSortTuning;

// A thread lists the pieces of one segment. The order of a list changes no result.
__global__ __launch_bounds__(kBlockThreads) void list_pieces(
    const __grid_constant__ Spans spans, const __grid_constant__ PieceBuffers buffers,
    bool merges) {
  await_earlier_kernels();
  __shared__ uint32_t counts[PieceBuffers::kLists];
  if (threadIdx.x < PieceBuffers::kLists) counts[threadIdx.x] = 0;
  __syncthreads();
  const Span span = global_thread() < spans.num_segments ? spans.span(global_thread()) : Span{};
  const bool is_long = span.length > Tuning::kMaxPiece;
  const bool is_listed = span.length > Tuning::kMaxShort && (merges || !is_long);
  const uint32_t full = is_listed ? (span.length - 1) / Tuning::kMaxPiece : 0;
  const uint32_t rest = span.length - full * Tuning::kMaxPiece;
  const int rest_class = is_listed ? max(32 - __clz(rest - 1) - Tuning::kLogMinPiece, 0) : 0;
  constexpr int kFull = Tuning::kClasses - 1;

  // The block reserves its share of each list at once.
  uint32_t rest_place = is_listed ? atomicAdd(&counts[rest_class], 1u) : 0;
  uint32_t full_place = full ? atomicAdd(&counts[kFull], full) : 0;
  uint32_t merged_place = full ? atomicAdd(&counts[PieceBuffers::kMerged], full + 1) : 0;
  if (__syncthreads_or(span.length > 0 && span.length <= Tuning::kMaxShort) && threadIdx.x == 0)
    atomicOr(&buffers.counters->has_short, 1u);
  if (threadIdx.x < PieceBuffers::kLists && counts[threadIdx.x] > 0)
    counts[threadIdx.x] = atomicAdd(&buffers.counters->pieces[threadIdx.x], counts[threadIdx.x]);
  __syncthreads();
  if (!is_listed) return;
  const auto put = [&](int list, uint32_t place, uint32_t piece) {
    if (counts[list] + place >= buffers.room[list]) return;
    buffers.lists[list][counts[list] + place] = {uint32_t(span.segment), uint32_t(span.start),
                                                 uint32_t(span.length), piece * Tuning::kMaxPiece};
  };
  put(rest_class, rest_place, full);
  if (!is_long) return;
  atomicMax(&buffers.counters->longest, static_cast<uint32_t>(span.length));
  for (uint32_t piece = 0; piece < full; ++piece) put(kFull, full_place + piece, piece);
  for (uint32_t piece = 0; piece <= full; ++piece)
    put(PieceBuffers::kMerged, merged_place + piece, piece);
}

// A thread fills those of a few slots that its segment is too short for.
constexpr int kPaddedSlots = 16;

template <class Bits>
__global__ void pad_slots(const __grid_constant__ SegmentSortJob job, int64_t rows) {
  await_earlier_kernels();
  const Picks& picks = job.out.picks;
  const int64_t part = global_thread() / rows, row = global_thread() - part * rows;
  const int64_t length = job.spans.span(row / job.spans.inner % job.spans.num_segments).length;
  if (picks.depend_on_nans() && length > 0) return;
  const int64_t end = min((part + 1) * kPaddedSlots, picks.count);
  for (int64_t slot = max(part * kPaddedSlots, length); slot < end; ++slot)
    job.out.put(job.out.origin(row), slot, Bits{0}, -1);
}

}  // namespace

void segment_sort(const Stream& stream, const SegmentSortJob& job, void* scratch) {
  const Spans& spans = job.spans;
  if (!job.is_whole) {
    const int64_t rows = spans.rows() * spans.num_segments;
    switch_bits(size_of(spans.dtype), [&](auto zero) {
      launch_threads(stream, pad_slots<decltype(zero)>,
                     rows * ceil_div(job.out.picks.count, kPaddedSlots), job, rows);
    });
  }
  Workspace workspace(scratch);
  const PieceBuffers buffers(workspace, job, stream.target);
  clear(stream, buffers.counters, sizeof(*buffers.counters));
  launch_threads(stream, list_pieces, spans.num_segments, spans, buffers, merges(job));
  sort_short_segments(stream, job, buffers);
  if (spans.length <= Tuning::kMaxShort) return;
  sort_pieces(stream, job, buffers);
  if (merges(job)) merge_pieces(stream, job, buffers);
  if (selects(job)) select_by_sampling(stream, spans, job.out, job.descending, buffers.selection);
}

}  // namespace baracuda::gpu
