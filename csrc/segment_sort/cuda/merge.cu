// Segments of several pieces. Each pass merges pairs of runs, counted from the segment's start, and
// a segment's last pass writes the output. So a segment takes only the passes that its own length
// needs, and a pass that none needs returns at once.
#include "common/launch.cuh"
#include "segment_sort/plan.h"

namespace baracuda::gpu {
namespace {

using Tuning = SegmentSortTuning;
constexpr int kItems = Tuning::kMergeItems;
constexpr uint32_t kTile = kBlockThreads * kItems;
constexpr uint32_t kTilesPerPiece = Tuning::kMaxPiece / kTile;

// How many of the first `count` keys of the merge come from the left run, which wins ties. A warp
// tries 32 places at a time.
template <class Bits>
__device__ __forceinline__ uint32_t cut_runs(const Bits* left, uint32_t left_length,
                                             uint32_t right_length, uint32_t count) {
  const Bits* const right = left + left_length;
  uint32_t low = count - min(count, right_length), high = min(count, left_length);
  while (low < high) {
    const uint32_t step = (high - low + 31) / 32, tried = low + threadIdx.x % 32 * step;
    const bool is_taken = tried < high && left[tried] <= right[count - 1 - tried];
    const uint32_t taken = __popc(__ballot_sync(kWholeWarp, is_taken));
    high = min(high, low + taken * step);
    if (taken > 0) low += (taken - 1) * step + 1;
  }
  return low;
}

template <class Bits>
__global__ __launch_bounds__(kBlockThreads) void merge_runs(
    const __grid_constant__ SegmentSortJob job, const __grid_constant__ PieceBuffers buffers,
    KeyOrder<Bits> order, int pass) {
  await_earlier_kernels();
  // A spare slot after every 32 spreads threads that are kItems apart over the banks.
  const auto padded = [](uint32_t slot) { return slot + slot / 32; };
  __shared__ Bits keys[kTile + kTile / 32 + 1];
  __shared__ uint32_t rows[kTile], cuts[2];
  __shared__ uint16_t sources[kTile + kTile / 32];
  const int64_t run = int64_t{Tuning::kMaxPiece} << pass;
  if (buffers.counters->longest <= run) return;
  const Spans& spans = job.spans;
  const int64_t lines = spans.rows();
  const int64_t turns = int64_t{buffers.count(PieceBuffers::kMerged)} * kTilesPerPiece * lines;
  const PieceBuffers::Run &from = buffers.runs[pass % 2], &to = buffers.runs[1 - pass % 2];

#pragma unroll 1
  for (int64_t turn = blockIdx.x; turn < turns; turn += gridDim.x) {
    const int64_t tile = lines == 1 ? turn : turn / lines, line = turn - tile * lines;
    const Piece piece = buffers.lists[PieceBuffers::kMerged][tile / kTilesPerPiece];
    const uint32_t first = piece.offset + tile % kTilesPerPiece * kTile;
    const bool is_last_pass = piece.length <= 2 * run;
    if (piece.length <= run || first >= piece.length) continue;
    if (is_last_pass && first >= job.out.picks.count) continue;
    const uint32_t pair = first & ~(2 * run - 1), count = min(piece.length - first, kTile);
    const uint32_t left_length = min(int64_t{piece.length - pair}, run);
    const uint32_t right_length = min(int64_t{piece.length - pair - left_length}, run);
    const int64_t start = line * spans.length + piece.start;
    const Bits* const pair_keys = static_cast<const Bits*>(from.keys) + start + pair;
    const uint32_t* const pair_rows = from.rows + start + pair;
    if (threadIdx.x < 64) {
      const uint32_t cut =
          cut_runs(pair_keys, left_length, right_length, first - pair + threadIdx.x / 32 * count);
      if (threadIdx.x % 32 == 0) cuts[threadIdx.x / 32] = cut;
    }
    __syncthreads();

    // The tile's part of the left run, then of the right.
    const uint32_t left_cut = cuts[0], lefts = min(cuts[1] - left_cut, count);
    const uint32_t right_shift = left_length + (first - pair - left_cut) - lefts;
    Bits own_keys[kItems];
    uint32_t own_rows[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const uint32_t slot = min(threadIdx.x + i * kBlockThreads, count - 1);
      const uint32_t at =
          min(slot + (slot < lefts ? left_cut : right_shift), left_length + right_length - 1);
      own_keys[i] = pair_keys[at], own_rows[i] = pair_rows[at];
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      keys[padded(threadIdx.x + i * kBlockThreads)] = own_keys[i];
      rows[threadIdx.x + i * kBlockThreads] = own_rows[i];
    }
    __syncthreads();

    const uint32_t before = min(threadIdx.x * kItems, count);
    uint32_t left = before - min(before, count - lefts);
    for (uint32_t high = min(before, lefts); left < high;) {
      const uint32_t middle = (left + high) / 2;
      const bool is_taken = keys[padded(middle)] <= keys[padded(lefts + before - 1 - middle)];
      is_taken ? left = middle + 1 : high = middle;
    }
    uint32_t right = lefts + before - left;
    Bits left_key = keys[padded(left)], right_key = keys[padded(right)];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const bool takes_left = right >= count || (left < lefts && left_key <= right_key);
      const uint32_t taken = takes_left ? left++ : right++;
      sources[padded(threadIdx.x * kItems + i)] = taken;
      (takes_left ? left_key : right_key) = keys[padded(min(taken + 1, kTile))];
    }
    __syncthreads();

    const int64_t origin = job.line_origin(line) + job.span_offset(piece.segment, piece.start);
    const Bits* const data = static_cast<const Bits*>(spans.data) + spans.origin(line);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const uint32_t slot = threadIdx.x + i * kBlockThreads, rank = first + slot;
      if (slot >= count) break;
      const uint32_t source = sources[padded(slot)], row = rows[source];
      const Bits key = keys[padded(source)];
      if (!is_last_pass) {
        static_cast<Bits*>(to.keys)[start + rank] = key;
        to.rows[start + rank] = row;
      } else if (rank < job.out.picks.count) {
        Bits value = order.decode(key);
        if (order.is_shared(key)) value = data[min(row, uint32_t(spans.length - 1)) * spans.inner];
        job.out.put(origin, rank, value, row);
      }
    }
  }
}

}  // namespace

void merge_pieces(const Stream& stream, const SegmentSortJob& job, const PieceBuffers& buffers) {
  const Spans& spans = job.spans;
  const int64_t blocks =
      std::min<int64_t>(ceil_div(spans.elements(), kTile), 6 * stream.target.multiprocessors);
  switch_bits(size_of(spans.dtype), [&](auto zero) {
    using Bits = decltype(zero);
    for (int pass = 0; int64_t{Tuning::kMaxPiece} << pass < spans.length; ++pass) {
      launch(stream, merge_runs<Bits>, blocks, kBlockThreads, 0, job, buffers,
             KeyOrder<Bits>(spans.dtype, job.descending), pass);
    }
  });
}

}  // namespace baracuda::gpu
