// How the GPU shares out segments. Their lengths are known only there, so every step is launched,
// and takes the segments that suit it.
#pragma once

#include "segment_sort/kernels.h"
#include "select/plan.h"

namespace baracuda {
namespace gpu {

struct SegmentSortTuning {
  // Up to this length, each key is ranked by counting.
  static constexpr int kMaxShort = 32;
  static constexpr int kShortItems = 8;
  // Longer segments are cut into pieces, which the network sorts in classes of one padded size.
  static constexpr int kMaxPiece = SelectTuning::kMaxSortedSegment;
  static constexpr int kLogMaxPiece = ceil_log2(kMaxPiece);
  static constexpr int kLogMinPiece = ceil_log2(kMaxShort + 1);
  static constexpr int kClasses = kLogMaxPiece - kLogMinPiece + 1;
  static constexpr int kMergeItems = 8;
};

// The keys of a segment from `offset` on, up to kMaxPiece of them.
struct alignas(16) Piece {
  uint32_t segment, start, length, offset;
};

// Whether segments of several pieces are sorted. Otherwise a selection serves them.
inline bool merges(const SegmentSortJob& job) {
  const Picks& picks = job.out.picks;
  return job.spans.length > SegmentSortTuning::kMaxPiece &&
         (job.is_whole || picks.count > SelectTuning::max_block_ranks(size_of(job.spans.dtype)));
}

inline bool selects(const SegmentSortJob& job) {
  return job.spans.length > SegmentSortTuning::kMaxPiece && !merges(job);
}

struct PieceBuffers {
  using Tuning = SegmentSortTuning;
  // After the classes comes a list of the pieces that are to be merged.
  static constexpr int kMerged = Tuning::kClasses, kLists = kMerged + 1;

  struct Counters {
    uint32_t pieces[kLists], longest, has_short;
  };

  PieceBuffers(Workspace& workspace, const SegmentSortJob& job, const Target& target)
      : counters(workspace.take<Counters>(1)) {
    const Spans& spans = job.spans;
    const int64_t long_pieces = 2 * spans.length / Tuning::kMaxPiece;
    for (int list = 0; list < kLists; ++list) {
      const int64_t whole =
          std::min(spans.num_segments, spans.length >> (Tuning::kLogMinPiece + list - 1));
      room[list] = long_pieces + (list == kMerged ? 0 : whole);
      lists[list] = workspace.take<Piece>(room[list]);
    }
    for (Run& run : runs) {
      const int64_t elements = merges(job) ? spans.elements() : 0;
      run = {workspace.take(elements * size_of(spans.dtype)), workspace.take<uint32_t>(elements)};
    }
    selection = workspace.take(selects(job) ? sampled_bytes(spans, job.out.picks, target) : 0);
  }

  // Only a grouping that is not sound overfills a list.
  BARACUDA_INLINE uint32_t count(int list) const {
    return counters->pieces[list] < room[list] ? counters->pieces[list] : room[list];
  }

  Counters* counters;
  Piece* lists[kLists];
  uint32_t room[kLists];
  // Merging passes alternate between these, [line][place].
  struct Run {
    void* keys;
    uint32_t* rows;
  } runs[2];
  void* selection;
};

}  // namespace gpu

// On the GPU the variant is that of the longest segment that the sizes allow.
inline Candidates plan_segment_sort(const SegmentSortJob& job, const Target& target) {
  if (!target.cuda) return Plan{Variant::kDirect, cpu::segment_sort_workspace(job)};
  const Variant variant = gpu::merges(job)    ? Variant::kMerge
                          : gpu::selects(job) ? Variant::kSampled
                                              : Variant::kNetwork;
  return Plan{variant, bytes_for<gpu::PieceBuffers>(job, target)};
}

}  // namespace baracuda
