// A team is a few rows of threads in a block, which take turns over a range of rows. The first
// kernel gives each short segment a team, which needs only its two offsets. The second ends at once
// unless the first met a long segment. It cuts the rows into equal pieces, whose teams search the
// offsets, and then joins the segments that cross from one tile, a block's pieces, to the next.
#include "common/launch.cuh"
#include "offset_sum/plan.h"
#include "primitives/cuda/lanes.cuh"

namespace baracuda::gpu {
namespace {

using Tuning = OffsetSumTuning;
using Span = OffsetSpan;

__device__ __forceinline__ Span span_of(const OffsetRuns& runs, int64_t matrix, int64_t segment) {
  int64_t begin, end;
  with_type(runs.offsets, [&](auto* list) { begin = list[segment], end = list[segment + 1]; });
  const int64_t first = matrix * runs.shape.length;
  return {matrix * runs.segments + segment, first + runs.clamped(begin), first + runs.clamped(end)};
}

// The segment that holds `row` if it is longer than a piece, and otherwise no rows. Every round
// waits for memory, so it probes several offsets, and it gives up once too few rows are left.
__device__ __forceinline__ Span long_span_at(const OffsetRuns& runs, int64_t row, int64_t piece) {
  const int64_t matrix = runs.shape.outer > 1 ? row / runs.shape.length : 0;
  const int64_t wanted = row - matrix * runs.shape.length;
  int64_t low = 0, high = runs.segments, floor = 0, ceiling = runs.shape.length;
  with_type(runs.offsets, [&](auto* list) {
    while (high - low > 1 && ceiling - floor > piece) {
      const int64_t first = low, count = high - low;
      const auto place = [&](int i) { return first + count * (i + 1) / (Tuning::kProbes + 1); };
      const auto probes =
          Vector<int64_t, Tuning::kProbes>::of([&](int i) { return list[place(i)]; });
#pragma unroll
      for (int i = 0; i < Tuning::kProbes; ++i) {
        if (probes[i] > wanted) {
          high = place(i), ceiling = runs.clamped(probes[i]);
          break;
        }
        low = place(i), floor = runs.clamped(probes[i]);
      }
    }
  });
  if (high - low != 1) return {};
  const Span span = span_of(runs, matrix, low);
  return span.rows() > piece && span.begin <= row && row < span.end ? span : Span{};
}

template <class Sum, int kWidth, class Term>
__device__ __forceinline__ auto plus(const Vector<Sum, kWidth>& sums, const Term& terms) {
  return Vector<Sum, kWidth>::of([&](int i) { return add(sums[i], static_cast<Sum>(terms[i])); });
}

// Adds the sums of the next `reach` rows of threads to a thread's own. The whole block calls it.
template <class Sums>
__device__ __forceinline__ Sums with_next_rows(Sums sums, int reach, int lanes) {
  __shared__ Sums shared[Tuning::kThreads];
#pragma unroll 1
  for (int distance = 1; __syncthreads_or(distance <= reach); distance *= 2) {
    shared[threadIdx.x] = sums;
    __syncthreads();
    if (distance <= reach) sums = plus(sums, shared[threadIdx.x + distance * lanes]);
  }
  return sums;
}

// One thread of a block, on one slab of the columns.
template <class T, class Access>
struct Worker {
  using A = Accumulator<T>;

  __device__ Worker(const OffsetSumJob& job, const OffsetTeams& teams, uint32_t slab)
      : job(job),
        teams(teams),
        columns(job.runs.shape.inner),
        row(threadIdx.x / teams.block.lanes),
        lane(threadIdx.x - row * teams.block.lanes),
        team(row / teams.size),
        member(row - team * teams.size),
        unit(int64_t{slab} * teams.block.lanes + lane),
        is_idle(row >= teams.block.rows || unit >= ceil_div(columns, Access::kWidth)),
        access(Access::of(unit, columns)) {}

  template <class Item>
  __device__ Item* at(Item* table, int64_t index) const {
    return table + index * columns + Access::first_column(unit);
  }

  // Of every `step`th of `rows` rows. A batch is summed by itself, to be rounded less often.
  template <class Sum, class Item>
  __device__ __forceinline__ auto sum(const Item* first, int rows, int step) const {
    Vector<Sum, Access::kWidth> sums{};
#pragma unroll 1
    for (; rows > 0; rows -= Tuning::kBatch * step) {
      typename Access::template Values<Item> values[Tuning::kBatch] = {};
#pragma unroll
      for (int j = 0; j < Tuning::kBatch; ++j, first += step * columns) {
        if (j * step < rows) values[j] = access.load(first);
      }
      auto batch = Vector<A, Access::kWidth>::of([&](int i) { return values[0][i]; });
#pragma unroll
      for (int j = 1; j < Tuning::kBatch; ++j) batch = plus(batch, values[j]);
      sums = plus(sums, batch);
    }
    return sums;
  }

  __device__ __forceinline__ auto sum_in_turns(int64_t begin, int rows) const {
    return sum<A>(at(static_cast<const T*>(job.data), begin + member), rows - member, teams.size);
  }

  template <class Sums>
  __device__ __forceinline__ void finish(int64_t segment, int64_t rows, const Sums& sums) const {
    access.store(at(static_cast<T*>(job.out), segment),
                 [&](int i) { return job.finish<T>(sums[i], rows); });
  }

  // A segment's first piece also takes the rows before it.
  __device__ __forceinline__ void sum_tile(const OffsetJoints& joints, int64_t tile) const {
    const int64_t piece = teams.piece(), start = (tile * teams.count + team) * piece;
    const Span span =
        !is_idle && start < job.runs.rows() ? long_span_at(job.runs, start, piece) : Span{};
    const bool is_first = span.rows() > 0 && start - span.begin < piece;
    const int64_t begin = is_first ? span.begin : start;
    const int rows = span.rows() > 0 ? min(start + piece, span.end) - begin : 0;
    const int64_t pieces = rows > 0 ? (span.end - start + piece - 1) >> teams.log_piece : 0;
    const int teams_left = teams.count - team;
    const int reach = min(pieces, int64_t{teams_left}) * teams.size - 1 - member;
    const auto sums = with_next_rows(sum_in_turns(begin, rows), reach, teams.block.lanes);
    const bool leads = !is_idle && member == 0, goes_on = leads && is_first && pieces > teams_left;
    // Only among offsets that fall can several segments go on. Each then ends here.
    const bool is_joined = __syncthreads_count(goes_on && lane == 0) == 1;
    if (unit == 0 && (is_joined ? goes_on : row == 0))
      joints.spans[tile] = is_joined ? span : Span{};
    const auto leave = [&](void* table) {
      access.store(at(static_cast<A*>(table), tile), [&](int i) { return sums[i]; });
    };
    if (leads && team == 0) leave(joints.heads);
    if (goes_on && is_joined) return leave(joints.tails);
    if (leads && is_first) finish(span.segment, span.rows(), sums);
  }

  // Finishes the segment, if there is one, whose first piece is in the tile and last is not.
  __device__ __forceinline__ void join(const OffsetJoints& joints, int64_t tile) const {
    const Span span = joints.spans[tile];
    if (span.rows() == 0) return;
    const int later = is_idle ? 0 : ((span.end - 1) >> teams.log_piece) / teams.count - tile;
    const A* const heads = at(static_cast<const A*>(joints.heads), tile + 1 + row);
    const int depth = teams.block.rows;
    const auto sums = with_next_rows(sum<LongSum<T>>(heads, later - row, depth),
                                     min(later, depth) - 1 - row, teams.block.lanes);
    if (is_idle || row > 0) return;
    finish(span.segment, span.rows(),
           plus(sums, access.load(at(static_cast<const A*>(joints.tails), tile))));
  }

  const OffsetSumJob& job;
  const OffsetTeams& teams;
  int64_t columns;
  uint32_t row, lane;
  int team, member;
  int64_t unit;
  bool is_idle;
  Access access;
};

// On a multiprocessor: the most that leave a thread the registers for its loads.
template <class T, class Access>
constexpr int kShortBlocks = resident_blocks(Access::kWidth == 1 && sizeof(T) < 8 ? 6 : 4);

// A long segment is left as 0, which stays if the offsets fall so that no search finds it.
template <class T, class Access>
__global__ __launch_bounds__(Tuning::kThreads, (kShortBlocks<T, Access>)) void sum_short(
    const __grid_constant__ OffsetSumJob job, const __grid_constant__ OffsetTeams teams,
    const __grid_constant__ OffsetJoints joints) {
  await_earlier_kernels();
  const OffsetRuns& runs = job.runs;
  const uint32_t slabs = teams.block.column_blocks, chunk = blockIdx.x / slabs;
  const Worker<T, Access> worker(job, teams, blockIdx.x - chunk * slabs);
  const int64_t segments = runs.shape.outer * runs.segments;
  bool met_long = false;
#pragma unroll 1
  for (int64_t first = int64_t{chunk} * teams.count; first < segments;
       first += teams.chunks * teams.count) {
    const int64_t segment = first + worker.team;
    const int64_t matrix = runs.shape.outer > 1 ? segment / runs.segments : 0;
    const bool is_there = !worker.is_idle && segment < segments;
    const Span span = is_there ? span_of(runs, matrix, segment - matrix * runs.segments) : Span{};
    met_long |= span.rows() > teams.piece();
    const int rows = in_range(span.rows(), teams.piece() + 1) ? span.rows() : 0;
    auto sums = worker.sum_in_turns(span.begin, rows);
    if (teams.size > 1)
      sums = with_next_rows(sums, min(rows, teams.size) - 1 - worker.member, teams.block.lanes);
    if (is_there && worker.member == 0) worker.finish(segment, rows, sums);
  }
  met_long = __syncthreads_or(met_long);
  if (threadIdx.x > 0 || blockIdx.x != chunk * slabs || teams.tiles == 0) return;
  joints.met_long[chunk] = met_long;
  if (chunk == 0) *joints.progress = {};
}

// Blocks take tiles as they come free. So those that wait to join wait only for blocks that run.
template <class T, class Access>
__global__ __launch_bounds__(Tuning::kThreads,
                             2) void sum_long(const __grid_constant__ OffsetSumJob job,
                                              const __grid_constant__ OffsetTeams teams,
                                              const __grid_constant__ OffsetJoints joints) {
  await_earlier_kernels();
  bool met_long = false;
#pragma unroll 4
  for (int i = threadIdx.x; i < teams.chunks; i += blockDim.x) met_long |= joints.met_long[i];
  if (!__syncthreads_or(met_long)) return;

  const uint32_t slabs = teams.block.column_blocks, tasks = teams.tiles * slabs;
  __shared__ uint32_t taken;
  while (true) {
    if (threadIdx.x == 0) taken = atomicAdd(&joints.progress->taken, 1);
    __syncthreads();
    const uint32_t task = taken;
    if (task >= tasks) break;
    Worker<T, Access>(job, teams, task % slabs).sum_tile(joints, task / slabs);
    __syncthreads();
    if (threadIdx.x == 0) __threadfence(), atomicAdd(&joints.progress->done, 1);
  }
  if (threadIdx.x == 0) {
    while (*static_cast<volatile uint32_t*>(&joints.progress->done) < tasks) __nanosleep(200);
    __threadfence();
  }
  __syncthreads();
  for (uint32_t task = blockIdx.x; task < tasks; task += gridDim.x)
    Worker<T, Access>(job, teams, task % slabs).join(joints, task / slabs);
}

template <class T, class Access>
void launch_both(const Stream& stream, const OffsetSumJob& job, const OffsetTeams& teams,
                 const OffsetJoints& joints) {
  const int64_t slabs = teams.block.column_blocks, threads = teams.block.threads();
  const int64_t most = Tuning::kLongBlocksPerMultiprocessor * stream.target.multiprocessors;
  launch(stream, sum_short<T, Access>, teams.chunks * slabs, threads, 0, job, teams, joints);
  launch(stream, sum_long<T, Access>, std::min(teams.tiles * slabs, most), threads, 0, job, teams,
         joints);
}

}  // namespace

void offset_sum(const Stream& stream, const OffsetSumJob& job, void* scratch) {
  const OffsetTeams teams(job.runs, stream.target);
  Workspace workspace(scratch);
  const OffsetJoints joints(workspace, job.runs, teams);
  switch_number(job.runs.shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto launch = teams.has_vectors ? launch_both<T, Lanes<kVectorWidth<T>>>
                        : teams.width > 1 ? launch_both<T, SpreadLanesOf<T>>
                                          : launch_both<T, Lanes<1>>;
    launch(stream, job, teams, joints);
  });
}

}  // namespace baracuda::gpu
