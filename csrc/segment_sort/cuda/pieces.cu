// Segments that fit a block, and the pieces of longer ones. In each turn a block fills its slots
// with pieces of one class, and sorts them as msort sorts rows.
#include <cuda_pipeline_primitives.h>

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
struct alignas(16) Row {
  int64_t source, target;  // offsets into the data, and into the output or the first run
  uint32_t start, length;
  uint32_t first_row;
  bool is_merged, is_run;  // a run's rows are consecutive, as with sorted ids
};

constexpr int kMaxRows = Tuning::kMaxPiece >> Tuning::kLogMinPiece;

template <class Bits, bool kFloat>
__global__ __launch_bounds__(Block<Bits>::kThreads, sizeof(Bits) == 8 ? 2 : 5) void sort_classes(
    const __grid_constant__ SegmentSortJob job, const __grid_constant__ PieceBuffers buffers,
    KeyOrder<Bits> order, uint32_t one) {
  await_earlier_kernels();
  constexpr int kItems = Block<Bits>::kItems;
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
      const uint32_t length = min(piece.length - piece.offset, uint32_t{Tuning::kMaxPiece});
      const uint32_t first_row = spans.row(start),
                     last_row = spans.row(start + max(length, 1u) - 1);
      rows[threadIdx.x] = {spans.origin(line),
                           is_merged
                               ? line * spans.length + start
                               : job.line_origin(line) + job.span_offset(piece.segment, start),
                           start,
                           length,
                           first_row,
                           is_merged,
                           last_row >= first_row && last_row - first_row + 1 == length};
    }
    const bool are_runs =
        __syncthreads_and(threadIdx.x >= kMaxRows >> list || rows[threadIdx.x].is_run);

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
    // A warp moves the slots of its own threads, a row at a time. Copies are asynchronous, so all
    // those of one stage are in flight together.
    const auto each_row = [&](const auto& body) {
      constexpr uint32_t kOwn = 32 * kItems;
      const uint32_t own = threadIdx.x / 32 * kOwn, step = min(slot_mask + 1, kOwn);
#pragma unroll 1
      for (uint32_t first = own; first < own + kOwn; first += step) {
        const Row row = rows[first >> log_slots];
        body(row, [&](uint32_t limit, const auto& visit) {
          const uint32_t end = min(limit, (first & slot_mask) + step);
#pragma unroll 4
          for (uint32_t i = (first & slot_mask) + threadIdx.x % 32; i < end; i += 32)
            visit(i, (first & ~slot_mask) + i);
        });
      }
      __pipeline_commit();
      __pipeline_wait_prior(0);
    };
    const auto fetch_row = [&](uint32_t slot, uint32_t place) {
      __pipeline_memcpy_async(&positions[slot], spans.low_half(spans.order, place), 4);
    };
    const auto fetched_row = [&](uint32_t slot) {
      return min(positions[slot], uint32_t(spans.length - 1));
    };

    Bits padding[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) padding[i] = sort.padding();
    values.store(threadIdx.x, padding);
    __syncwarp();
    if (!are_runs) {
      each_row([&](const Row& row, const auto& each) {
        if (!row.is_run)
          each(row.length, [&](uint32_t i, uint32_t slot) { fetch_row(slot, row.start + i); });
      });
    }
    each_row([&](const Row& row, const auto& each) {
      const Bits* const data = static_cast<const Bits*>(spans.data) + row.source;
      each(row.length, [&](uint32_t i, uint32_t slot) {
        const Bits* const from =
            data + (row.is_run ? row.first_row + i : fetched_row(slot)) * spans.inner;
        if constexpr (sizeof(Bits) < 4) {
          values[slot] = *from;
        } else {
          __pipeline_memcpy_async(&values[slot], from, sizeof(Bits));
        }
      });
    });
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
    const auto wanted = [&](const Row& row) -> uint32_t {
      return row.is_merged ? row.length : min(int64_t{row.length}, picks.count);
    };
    if (!are_runs) {
      each_row([&](const Row& row, const auto& each) {
        if (!row.is_run)
          each(wanted(row),
               [&](uint32_t, uint32_t slot) { fetch_row(slot, row.start + positions[slot]); });
      });
    }
    each_row([&](const Row& row, const auto& each) {
      const auto from = [&](uint32_t slot) {
        return row.is_run ? row.first_row + positions[slot] : fetched_row(slot);
      };
      if (row.is_merged) {
        Bits* const keys = static_cast<Bits*>(buffers.runs[0].keys) + row.target;
        uint32_t* const key_rows = buffers.runs[0].rows + row.target;
        each(row.length, [&](uint32_t rank, uint32_t slot) {
          keys[rank] = order.encode(values[slot]), key_rows[rank] = from(slot);
        });
      } else {
        Bits* const out = static_cast<Bits*>(job.out.values) + row.target;
        int64_t* const indices = static_cast<int64_t*>(job.out.indices.data) + row.target;
        each(wanted(row), [&](uint32_t rank, uint32_t slot) {
          out[rank * spans.inner] = values[slot], indices[rank * spans.inner] = from(slot);
        });
      }
    });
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
