// Radix sorting of 64-bit keys by their leading digits alone.
//
// Few keys of a row share their first log2(length) + 14 varying bits, so the passes over the digits
// below are left out, and each short run that shares a prefix is then sorted in place. A sample
// keeps clustered rows away from this. A row that still has a long run out of order is sorted
// again by every digit, so the result is exact for any input.
#pragma once

#include "primitives/cuda/radix.cuh"
#include "sort/plan.h"

namespace baracuda::gpu {
namespace prefix {

constexpr int kSample = SortTuning::kPrefixSample;
constexpr int kMaxRun = 32;

// A block decides for its row which digits the first sort skips.
template <class Io>
__global__ __launch_bounds__(1024) void skip_shared_bits(const __grid_constant__ Io io,
                                                         radix::Params p, PrefixRow* plans,
                                                         RowSummary* retries) {
  await_earlier_kernels();
  constexpr int kLogSlots = ceil_log2(2 * kSample), kItems = kSample / 1024;
  __shared__ unsigned long long slots[1 << kLogSlots];
  RowSummary& summary = p.buffers.summaries[blockIdx.x];
  const uint64_t varying = summary.varying_bits;
  const int spare_bits = 64 - __clzll(varying) - ceil_log2(p.length) - SortTuning::kPrefixExtraBits;
  const int shift = max(spare_bits, 0) / p.digit_bits * p.digit_bits;

  uint64_t keys[kItems] = {};
  const auto slot = [&](int k) -> auto& {
    return slots[(keys[k] >> shift) * 0x9e3779b97f4a7c15 >> (64 - kLogSlots)];
  };
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    keys[k] =
        io.key(io.input[blockIdx.x * p.length + (threadIdx.x + k * 1024) * p.length / kSample]);
    atomicExch(&slot(k), keys[k]);
  }
  __syncthreads();
  bool clashes = false;
#pragma unroll
  for (int k = 0; k < kItems; ++k)
    clashes |= slot(k) != keys[k] && (slot(k) ^ keys[k]) >> shift == 0;
  // Scaled up, this is how many other keys share an average key's prefix.
  const bool clustered = __syncthreads_count(clashes) * p.length > kSample * kSample / 2;
  if (threadIdx.x > 0) return;
  const bool skips = summary.unsorted && !clustered && varying >> shift << shift != varying;
  plans[blockIdx.x] = {varying, skips ? shift : 0};
  retries[blockIdx.x] = {0, true};  // no digit to sort by, until repair() asks
  if (skips) summary.varying_bits = varying >> shift << shift;
}

// The thread at the start of a short run sorts it. Other threads may read the run meanwhile, but
// act only on its prefix, which moving its keys does not change.
template <class Io>
__global__ __launch_bounds__(kBlockThreads) void repair(const __grid_constant__ Io io,
                                                        int64_t length, uint32_t blocks_per_row,
                                                        const PrefixRow* plans,
                                                        RowSummary* retries) {
  await_earlier_kernels();
  constexpr int kItems = SortTuning::kPrefixRepairItems;
  const int64_t row = blockIdx.x / blocks_per_row;
  const PrefixRow plan = plans[row];
  if (plan.skipped_bits == 0) return;
  uint64_t* const values = io.values + row * length;
  const MutableIndices indices = io.indices.from(row * length);
  const auto key_at = [&](int64_t i) { return io.key(values[i]); };
  const int64_t first = int64_t{blockIdx.x % blocks_per_row} * kItems * kBlockThreads + threadIdx.x;

  // Most keys are done with here. Equal neighbours matter only at the start of a run.
  uint32_t to_visit = 0;
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    const int64_t i = min(first + k * kBlockThreads, length - 2);
    const uint64_t key = key_at(i), next = key_at(i + 1), previous = key_at(max(i - 1, int64_t{0}));
    const bool starts = i == 0 || (key ^ previous) >> plan.skipped_bits != 0;
    const bool shares = (key ^ next) >> plan.skipped_bits == 0;
    to_visit |= (shares & (starts | (key > next)) & (i == first + k * kBlockThreads)) << k;
  }
  for (; to_visit; to_visit &= to_visit - 1) {
    const int64_t i = first + (__ffs(to_visit) - 1) * kBlockThreads;
    const uint64_t own_prefix = key_at(i) >> plan.skipped_bits;
    int64_t begin = i, end = i + 1;
    while (end - begin <= kMaxRun && begin > 0 &&
           key_at(begin - 1) >> plan.skipped_bits == own_prefix)
      --begin;
    while (end - begin <= kMaxRun && end < length && key_at(end) >> plan.skipped_bits == own_prefix)
      ++end;
    if (end - begin > kMaxRun) {
      if (key_at(i) > key_at(i + 1)) retries[row].varying_bits = plan.varying_bits;
      continue;
    }
    for (int64_t next = begin + 1; begin == i && next < end; ++next) {
      for (int64_t j = next; j > begin && key_at(j - 1) > key_at(j); --j) {
        const uint64_t value = values[j];
        const int64_t index = indices[j];
        values[j] = values[j - 1];
        indices.set(j, indices[j - 1]);
        values[j - 1] = value;
        indices.set(j - 1, index);
      }
    }
  }
}

}  // namespace prefix

template <class Io>
void radix_sort_by_prefix(const Stream& stream, const RadixProblem& problem, const Io& io,
                          const RadixSortBuffers& buffers) {
  radix::Params params = radix::count(stream, problem, io, buffers.radix);
  launch(stream, prefix::skip_shared_bits<Io>, problem.rows, 1024, 0, io, params,
         buffers.prefix_rows, buffers.retries);
  radix::scatter(stream, problem.rows, io, params);
  const int64_t blocks_per_row =
      ceil_div(problem.length, SortTuning::kPrefixRepairItems * kBlockThreads);
  launch(stream, prefix::repair<Io>, problem.rows * blocks_per_row, kBlockThreads, 0, io,
         problem.length, blocks_per_row, buffers.prefix_rows, buffers.retries);
  clear(stream, params.buffers.tile_counts,
        static_cast<char*>(params.buffers.keys) - static_cast<char*>(params.buffers.tile_counts));
  params.buffers.summaries = buffers.retries;
  radix::scatter(stream, problem.rows, io, params);
}

}  // namespace baracuda::gpu
