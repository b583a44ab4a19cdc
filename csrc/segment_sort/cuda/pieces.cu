// Segments that fit a block, and the pieces of longer ones. In each turn a block fills its slots
// with pieces of one class, and sorts them as msort sorts rows.
#include "primitives/cuda/block_sort.cuh"
#include "segment_sort/plan.h"

namespace baracuda::gpu {
namespace {

using Tuning = SegmentSortTuning;

template <class Bits>
struct Block {
  static constexpr int kItems = SortTuning::long_items(sizeof(Bits));
  static constexpr int kThreads = Tuning::kMaxPiece / kItems;
  static constexpr int kWordBytes = kThreads * padded_chunk_bytes(kItems, sizeof(uint32_t));
  static constexpr int kValueBytes = kThreads * padded_chunk_bytes(kItems, sizeof(Bits));
};

// One line of a piece.
struct Row {
  int64_t source, target;  // offsets into the data, and into the output or the first run
  uint32_t start, length;
  bool is_merged;
};

constexpr int kMaxRows = Tuning::kMaxPiece >> Tuning::kLogMinPiece;

template <class Bits, bool kFloat>
__global__ __launch_bounds__(Block<Bits>::kThreads) void sort_classes(
    const __grid_constant__ SegmentSortJob job, const __grid_constant__ PieceBuffers buffers,
    KeyOrder<Bits> order, uint32_t one) {
  await_earlier_kernels();
  constexpr int kItems = Block<Bits>::kItems, kThreads = Block<Bits>::kThreads;
  constexpr int kBatch = 16;
  extern __shared__ uint4 shared[];
  const SharedRow<uint32_t, kItems> positions{reinterpret_cast<char*>(shared)};
  const SharedRow<Bits, kItems> values{positions.start + Block<Bits>::kWordBytes};
  Row* const rows = reinterpret_cast<Row*>(values.start + Block<Bits>::kValueBytes);
  const Spans& spans = job.spans;
  const int64_t lines = spans.rows();
  if constexpr (sizeof(Bits) > 2) order.sign = kFloat ? order.kSign : 0;  // as a constant, it folds

  // Turns are numbered through all classes, the longest pieces first.
  int list = Tuning::kClasses;
  int64_t pieces = 0, first_turn = 0, end_turn = 0;
#pragma unroll 1
  for (int64_t turn = blockIdx.x;; turn += gridDim.x) {
    while (turn >= end_turn) {
      if (--list < 0) return;
      pieces = buffers.count(list);
      first_turn = end_turn;
      end_turn += (pieces * lines + (kMaxRows >> list) - 1) >> (Tuning::kClasses - 1 - list);
    }
    const int log_slots = Tuning::kLogMinPiece + list;
    const uint32_t slot_mask = (1 << log_slots) - 1;
    __syncthreads();
    if (threadIdx.x < kMaxRows >> list) {
      // Neighbouring rows are neighbouring columns, which share sectors.
      const int64_t item = (turn - first_turn) * (kMaxRows >> list) + threadIdx.x;
      const int64_t index = lines == 1 ? item : item / lines, line = item - index * lines;
      const Piece piece = index < pieces ? buffers.lists[list][index] : Piece{};
      const bool is_merged = piece.length > Tuning::kMaxPiece;
      const uint32_t start = piece.start + piece.offset;
      rows[threadIdx.x] = {
          spans.origin(line),
          is_merged ? line * spans.length + start : job.origin(line, piece.segment, start), start,
          min(piece.length - piece.offset, uint32_t{Tuning::kMaxPiece}), is_merged};
    }
    __syncthreads();

    const int row_threads = (1 << log_slots) / kItems;
    const int first_thread = threadIdx.x & -row_threads;
    const RowSort<Bits, kFloat, kItems> sort{
        {static_cast<int>(threadIdx.x) - first_thread,
         row_threads,
         {reinterpret_cast<char*>(positions.chunk(first_thread))},
         one},
        {reinterpret_cast<char*>(values.chunk(first_thread))},
        order,
        static_cast<int>(rows[first_thread * kItems >> log_slots].length),
        log_slots};
#pragma unroll 1
    for (uint32_t base = threadIdx.x; base < Tuning::kMaxPiece; base += kBatch * kThreads) {
      uint32_t from[kBatch];
      Bits loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t slot = base + i * kThreads;
        const Row& row = rows[slot >> log_slots];
        from[i] = (slot & slot_mask) < row.length ? spans.row(row.start + (slot & slot_mask)) : ~0u;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Bits* const data =
            static_cast<const Bits*>(spans.data) + rows[(base + i * kThreads) >> log_slots].source;
        loaded[i] = from[i] != ~0u ? data[from[i] * spans.inner] : sort.padding();
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) values[base + i * kThreads] = loaded[i];
    }
    __syncthreads();
    sort.run();

    const Picks& picks = job.out.picks;
    if (picks.depend_on_nans()) {
      // These picks have two slots at most.
      const uint32_t own = threadIdx.x / 2, slot = threadIdx.x % 2, first = own << log_slots;
      if (own >= kMaxRows >> list || slot >= picks.count || rows[own].length == 0) continue;
      job.out.put_from_sorted(
          rows[own].target, slot, rows[own].length, order,
          [&](uint32_t rank) { return values[first + rank]; },
          [&](uint32_t rank) { return spans.row(rows[own].start + positions[first + rank]); });
      continue;
    }
    // Pieces are merged only for counts that need most of their ranks anyway.
    const bool wants_all = picks.count > SelectTuning::max_block_ranks(sizeof(Bits));
    const int log_ranks =
        wants_all ? log_slots : min(32 - __clz(uint32_t(picks.count) - 1), log_slots);
    const uint32_t count = min(picks.count, int64_t{Tuning::kMaxPiece});
    const uint32_t ranks = (kMaxRows >> list) << log_ranks;
    constexpr int kStores = 8;
#pragma unroll 1
    for (uint32_t base = threadIdx.x; base < ranks; base += kStores * kThreads) {
      const auto each = [&](const auto& body) {
#pragma unroll
        for (int i = 0; i < kStores; ++i) {
          const uint32_t at = base + i * kThreads, rank = at & ((1 << log_ranks) - 1);
          if (at >= ranks) break;
          const Row& row = rows[at >> log_ranks];
          if (rank < row.length && (row.is_merged || rank < count))
            body(i, row, rank, (at >> log_ranks << log_slots) + rank);
        }
      };
      uint32_t from[kStores];
      each([&](int i, const Row& row, uint32_t, uint32_t slot) {
        from[i] = spans.row(row.start + positions[slot]);
      });
      each([&](int i, const Row& row, uint32_t rank, uint32_t slot) {
        if (!row.is_merged) return job.out.put(row.target, rank, values[slot], from[i]);
        static_cast<Bits*>(buffers.runs[0].keys)[row.target + rank] = order.encode(values[slot]);
        buffers.runs[0].rows[row.target + rank] = from[i];
      });
    }
  }
}

}  // namespace

void sort_pieces(const Stream& stream, const SegmentSortJob& job, const PieceBuffers& buffers) {
  const Spans& spans = job.spans;
  switch_bits(size_of(spans.dtype), [&](auto zero) {
    using Bits = decltype(zero);
    const int64_t shared_bytes =
        Block<Bits>::kWordBytes + Block<Bits>::kValueBytes + kMaxRows * sizeof(Row);
    // Padding at most doubles a piece. Many blocks share the turns more evenly than few.
    const int64_t most_turns = 2 * spans.elements() / Tuning::kMaxPiece + Tuning::kClasses;
    const int64_t blocks = std::min<int64_t>(most_turns, 20 * stream.target.multiprocessors);
    launch(
        stream,
        is_float(spans.dtype) ? sort_classes<Bits, (sizeof(Bits) > 2)> : sort_classes<Bits, false>,
        blocks, Block<Bits>::kThreads, shared_bytes, job, buffers,
        KeyOrder<Bits>(spans.dtype, job.descending), 1u);
  });
}

}  // namespace baracuda::gpu
