// Rows too long for a block, sorted in two or three passes.
//
// The first pass sorts runs that fit a block, in buckets. Each later one merges a group of runs: it
// cuts them all at the same splitters, and sorts the pieces between two cuts as one tile. The
// splitters are evenly spaced among a sorted sample of every run, which bounds a tile's size for
// any keys (Shi and Schaeffer's "regular sampling"). Ties are ordered by position throughout, so
// they are cut as evenly as other keys, and stay in order.
#include <cuda_pipeline_primitives.h>

#include "primitives/cuda/block_sort.cuh"
#include "primitives/cuda/prefetch.cuh"
#include "primitives/cuda/scan.cuh"
#include "sort/plan.h"

namespace baracuda::gpu {
namespace {

constexpr uint32_t kStride = SortTuning::kSampleStride;

template <class Bits>
struct Params {
  MergePass pass;
  KeyOrder<Bits> order;
  uint32_t length;
  const Bits* values;
  const uint32_t* positions;
  uint32_t* cuts;  // [row][group][tile, and one more][run], as places in the run
  Bits* out_values;
  MutableIndices out_positions;
  uint32_t out_length;  // ranks past it are dropped
  // The last key of every stride, [row][group][sample]. A pass leaves those of the next.
  Bits* samples;
  uint32_t next_row_samples;
  // A tile prefetches an equal share of the input, this many tiles ahead.
  uint32_t tiles_ahead, prefetched;
  int64_t elements;
  uint32_t one;
};

// A thread finds where one splitter cuts one run.
template <class Bits>
__global__ void find_cuts(const __grid_constant__ Params<Bits> p, int64_t groups,
                          const int32_t* sample_order) {
  await_earlier_kernels();
  const MergePass& pass = p.pass;
  const int64_t piece = global_thread() / (pass.tiles + 1), group = piece / pass.runs;
  if (group >= groups) return;
  const uint32_t tile = global_thread() - piece * (pass.tiles + 1), run = piece - group * pass.runs;
  const int64_t row = group / pass.groups;
  const int64_t start = ((group - row * pass.groups) * pass.runs + run) * pass.run_length;
  const uint32_t run_length = max(min(p.length - start, int64_t{pass.run_length}), int64_t{0});

  uint32_t cut = tile == pass.tiles ? run_length : 0;
  if (tile > 0 && tile < pass.tiles) {
    const Bits* const samples = p.samples + group * pass.group_samples;
    const uint32_t chosen = sample_order[group * pass.group_samples + tile * pass.tile_samples - 1];
    const Bits splitter = p.order.encode(samples[chosen]);
    const uint32_t first = run * pass.run_length, splitter_end = (chosen + 1) * kStride;
    // The samples are close together, so only the last steps read the run itself.
    for (uint32_t step = run_length ? 1u << (31 - __clz(run_length)) : 0; step > 0; step /= 2) {
      const uint32_t end = cut + step;
      if (end > run_length) continue;
      const Bits key = p.order.encode(step >= kStride ? samples[(first + end) / kStride - 1]
                                                      : p.values[row * p.length + start + end - 1]);
      if (key < splitter || (key == splitter && first + end <= splitter_end)) cut = end;
    }
  }
  p.cuts[(group * (pass.tiles + 1) + tile) * pass.runs + run] = cut;
}

// The part of a row that a tile fills.
struct Span {
  uint32_t start, count;
};

// Starts to copy the tile's piece of every run, in the order of the runs. Warps take turns at them.
template <class Bits, int kItems>
__device__ __forceinline__ Span load_pieces(const Params<Bits>& p, int64_t row,
                                            const SharedRow<Bits, kItems>& values,
                                            uint32_t* positions) {
  const MergePass& pass = p.pass;
  const uint32_t lane = threadIdx.x % 32, group = blockIdx.x / pass.tiles;
  const uint32_t* const cuts = p.cuts + (int64_t{blockIdx.x} + group) * pass.runs;
  const uint32_t group_start = group % pass.groups * pass.runs * pass.run_length;
  const Bits* const row_values = p.values + row * p.length;
  const uint32_t* const row_positions = p.positions + row * p.length;
  Span span{group_start, 0};
  for (uint32_t base = 0; base < pass.runs; base += 32) {
    const uint32_t run = base + lane;
    const uint32_t cut = run < pass.runs ? cuts[run] : 0;
    const uint32_t count = run < pass.runs ? cuts[pass.runs + run] - cut : 0;
    const uint32_t end = span.count + warp_inclusive_sum(count), begin = end - count;
    const uint32_t offset = group_start + run * pass.run_length + cut - begin;
    for (uint32_t own = threadIdx.x / 32; own < min(pass.runs - base, 32); own += blockDim.x / 32) {
      const uint32_t own_end = __shfl_sync(kWholeWarp, end, own);
      const uint32_t own_offset = __shfl_sync(kWholeWarp, offset, own);
#pragma unroll 1
      for (uint32_t slot = __shfl_sync(kWholeWarp, begin, own) + lane; slot < own_end; slot += 32) {
        __pipeline_memcpy_async(&values[slot], row_values + (own_offset + slot), sizeof(Bits));
        __pipeline_memcpy_async(positions + slot, row_positions + (own_offset + slot), 4);
      }
    }
    span = {span.start + __shfl_sync(kWholeWarp, warp_inclusive_sum(cut), 31),
            __shfl_sync(kWholeWarp, end, 31)};
  }
  return span;
}

template <class Bits, bool kFloat>
__global__ __launch_bounds__(SortTuning::kMaxThreads) void sort_tile(
    const __grid_constant__ Params<Bits> p) {
  await_earlier_kernels();
  constexpr int kItems = SortTuning::long_items(sizeof(Bits));
  extern __shared__ uint4 shared[];
  const SharedRow<uint32_t, kItems> slots{reinterpret_cast<char*>(shared)};
  const SharedRow<Bits, kItems> values{reinterpret_cast<char*>(slots.chunk(blockDim.x))};
  uint32_t* const positions = reinterpret_cast<uint32_t*>(values.chunk(blockDim.x));

  const int64_t row = blockIdx.x / (p.pass.groups * p.pass.tiles);
  const Span span = load_pieces(p, row, values, positions);
  if (threadIdx.x == 0) {
    const int64_t first = int64_t{blockIdx.x + p.tiles_ahead} * p.prefetched;
    prefetch(p.values, p.elements, first, p.prefetched);
    prefetch(p.positions, p.elements, first, p.prefetched);
  }
  if (span.count == 0) return;
  RowSort<Bits, kFloat, kItems> sort{
      {static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x), slots, p.one},
      values,
      p.order,
      static_cast<int>(span.count),
      p.pass.log_slots};
  sort.order.sign = kFloat ? KeyOrder<Bits>::kSign : 0;  // as a constant, it folds
  __pipeline_commit();
  for (uint32_t slot = span.count + threadIdx.x; slot < kItems * blockDim.x; slot += blockDim.x)
    values[slot] = sort.padding();
  __pipeline_wait_prior(0);
  if (span.start >= p.out_length) return;
  __syncthreads();
  sort.run();

  // Warps write whole lines, wherever the tile starts.
  const int64_t at = row * p.out_length + span.start;
  const uint32_t kept = min(span.count, p.out_length - span.start);
  uint32_t first = threadIdx.x - static_cast<uint32_t>(at % 32);
  if (first >= blockDim.x) first += blockDim.x;
  with_type(p.out_positions, [&](auto* out_positions) {
    // A thread's slots are a fixed distance apart, padding included.
    const Bits* value = &values[first];
    const uint32_t* slot = &slots[first];
    const uint32_t value_step = &values[blockDim.x] - &values[0];
    const uint32_t slot_step = &slots[blockDim.x] - &slots[0];
#pragma unroll 8
    for (uint32_t i = first; i < kept; i += blockDim.x) {
      p.out_values[at + i] = *value;
      out_positions[at + i] = positions[*slot];
      value += value_step, slot += slot_step;
    }
  });
  if (p.next_row_samples == 0) return;
  const uint32_t end = span.start + span.count;
  // The row's last tile also pads the last group's samples.
  for (uint32_t sample = span.start / kStride + threadIdx.x;
       sample < (end == p.length ? p.next_row_samples : end / kStride); sample += blockDim.x) {
    p.samples[row * p.next_row_samples + sample] =
        sample < end / kStride ? values[(sample + 1) * kStride - 1 - span.start] : p.order.last();
  }
}

template <class Bits>
void merge_as(const Stream& stream, const SortProblem& problem, const SortArgs& args,
              const MergeBuffers& buffers) {
  const MergeShape shape(problem, stream.target);
  Params<Bits> p{shape.passes[0], {problem.dtype, args.descending}};
  p.length = problem.length;
  p.cuts = buffers.cuts;
  p.samples = static_cast<Bits*>(buffers.samples);
  p.tiles_ahead = SortTuning::kPrefetchedTiles * stream.target.multiprocessors;
  p.elements = problem.elements();
  p.one = 1;
  // Passes alternate between the workspace and the outputs, and end in the outputs.
  const auto output_before = [&](int passes) {
    if (passes == 0) return args.result(problem.length);
    return SortedPrefix{passes % 2 ? buffers.values : args.values,
                        {passes % 2 ? buffers.positions : args.indices.data, false},
                        problem.length};
  };
  SortedPrefix out = output_before(shape.count);
  sort_by_buckets(stream, problem, {args.input, out.values, out.indices, args.descending},
                  shape.first_run, {p.samples, shape.passes[0].row_samples()});
  for (int index = 0; index < shape.count; ++index) {
    const MergePass& pass = p.pass = shape.passes[index];
    const int64_t groups = problem.rows() * pass.groups;
    p.values = static_cast<const Bits*>(out.values);
    p.positions = static_cast<const uint32_t*>(out.indices.data);
    const SortProblem samples = pass.sample_problem(problem);
    sort(stream, fastest_sort(samples, stream.target), samples,
         {p.samples, buffers.sorted_samples, {buffers.sample_order, false}, args.descending},
         buffers.sample_scratch);
    launch_threads(stream, find_cuts<Bits>, groups * pass.runs * (pass.tiles + 1), p, groups,
                   buffers.sample_order);
    const int left = shape.count - 1 - index;
    out = output_before(left);
    p.out_values = static_cast<Bits*>(out.values);
    p.out_positions = out.indices;
    p.out_length = out.length;
    p.next_row_samples = left > 0 ? shape.passes[index + 1].row_samples() : 0;
    // A group is read from all its runs at once, so only a whole one is worth fetching ahead.
    p.prefetched = pass.tiles <= p.tiles_ahead ? ceil_div(p.elements, groups * pass.tiles) : 0;
    const TileShape block(pass.log_slots, problem.dtype, stream.target);
    launch(stream, is_float(problem.dtype) ? sort_tile<Bits, true> : sort_tile<Bits, false>,
           groups * pass.tiles, block.threads, block.shared_bytes, p);
  }
}

}  // namespace

void sort_by_merging(const Stream& stream, const SortProblem& problem, const SortArgs& args,
                     void* scratch) {
  Workspace workspace(scratch);
  const MergeBuffers buffers(workspace, problem, stream.target);
  (size_of(problem.dtype) == 8 ? merge_as<uint64_t> : merge_as<uint32_t>)(stream, problem, args,
                                                                          buffers);
}

}  // namespace baracuda::gpu
