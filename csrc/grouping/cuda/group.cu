// Grouping: a stable sort of the ids, over only the bits that the number of segments needs.
#include "grouping/cuda/plan.h"
#include "primitives/cuda/radix.cuh"

namespace baracuda::gpu {
namespace {

template <class Word>
struct IdIo {
  using Key = Word;
  using Position = Word;
  static constexpr int kDigitBits = GroupingTuning::kRadixDigitBits;

  Ids ids;
  int64_t segments;
  Word* values;
  MutableIndices indices;
  int64_t wrap = ids.rule == IdRule::kWrap ? segments : 0;  // what a negative id gains

  template <class Body>
  __device__ void with_input(const Body& body) const {
    with_type(ids, body);
  }
  // Without a branch, so that a batch of loads stays in flight; check() applies the rest of the
  // rule.
  __device__ Key key(int64_t id) const {
    id += id >> 63 & wrap;
    return in_range(id, segments) ? id : segments;
  }
  __device__ void check(Key key) const { ids.resolve(key, segments); }
  __device__ Key unchanged(int64_t id) const { return key(id); }
  __device__ Key value(Key key, int64_t) const { return key; }
  __device__ radix::RowResult<Key> result(int64_t) const { return {values, indices}; }
};

constexpr int kRankThreads = 1024;

// For short lists, where launches cost more than work: a warp counts the ids that precede its own.
template <class Word>
__global__ __launch_bounds__(kRankThreads) void rank_ids(IdIo<Word> io, int count) {
  await_earlier_kernels();
  __shared__ Word keys[GroupingTuning::kMaxRankedIds];
  for (int i = threadIdx.x; i < count; i += kRankThreads) keys[i] = io.key(io.ids[i]);
  __syncthreads();
  const int row = global_thread() / 32, lane = threadIdx.x % 32;
  if (row >= count) return;
  const Word key = keys[row];
  io.check(key);
  int rank = 0;
  for (int i = lane; i < count; i += 32) rank += keys[i] < key + (i < row);
  for (int d = 16; d > 0; d /= 2) rank += __shfl_xor_sync(kWholeWarp, rank, d);
  if (lane > 0) return;
  io.values[rank] = key;
  io.indices.set(rank, row);
}

template <class Word>
void group_as(const Stream& stream, Ids ids, int64_t rows, int64_t segments, MutableGrouping out,
              void* scratch) {
  const IdIo<Word> io{ids, segments, static_cast<Word*>(out.ids.data), out.rows};
  if (rows <= GroupingTuning::kMaxRankedIds) {
    return launch(stream, rank_ids<Word>, ceil_div(rows * 32, kRankThreads), kRankThreads, 0, io,
                  rows);
  }
  const RadixProblem problem = grouping_problem(rows, segments, out.ids.wide, stream.target);
  Workspace workspace(scratch);
  radix_sort(stream, problem, io, RadixBuffers(workspace, problem));
}

}  // namespace

void group(const Stream& stream, Ids ids, int64_t rows, int64_t segments, MutableGrouping out,
           void* workspace) {
  (out.ids.wide ? group_as<unsigned long long> : group_as<uint32_t>)(stream, ids, rows, segments,
                                                                     out, workspace);
}

}  // namespace baracuda::gpu
