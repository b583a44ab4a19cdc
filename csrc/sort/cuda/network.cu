// Rows that fit in a block: one read and one write of global memory, and no workspace. Loads and
// stores pass through shared memory, so they coalesce for any row length and along any dim.
#include <cuda_pipeline_primitives.h>

#include "primitives/cuda/block_sort.cuh"
#include "sort/plan.h"

namespace baracuda::gpu {
namespace {

template <class Bits>
struct Params {
  SortArgs args;
  KeyOrder<Bits> order;
  int64_t rows, inner;
  int length, slots, log_slots, log_rows, value_pitch, word_pitch;
  bool vectors;  // rows are contiguous, and every array has whole aligned vectors in them
  uint32_t one;
  Picked picked;  // in place of the outputs in `args`, if it has any
  Divisor row_slots;
};

// How the block's slots map to global memory. In kPacked, the slots are the elements.
enum class Layout { kPacked, kVectors, kElements, kStrided };

template <class Bits, int kItems, Layout kLayout>
struct Transfer {
  static constexpr bool kVectors = kLayout == Layout::kPacked || kLayout == Layout::kVectors;
  static constexpr int kWidth = kVectors ? SharedRow<Bits, kItems>::kWidth : 1;

  const Params<Bits>& p;

  // Calls body(slot, element, present) for each of the thread's groups of kGroup slots.
  template <class T, int kGroup, class Body>
  __device__ __forceinline__ void visit(char* tile, int pitch, const Body& body) const {
    const int64_t first_row = int64_t{blockIdx.x} << p.log_rows;
    if constexpr (kLayout == Layout::kStrided) {
      const int own_row = threadIdx.x & ((1 << p.log_rows) - 1);
      const int64_t row = first_row + own_row, outer = row / p.inner;
      const int64_t start = outer * p.length * p.inner + (row - outer * p.inner);
      const SharedRow<T, kItems> slots{tile + own_row * pitch};
      const int length = row < p.rows ? p.length : 0;
#pragma unroll 8
      for (int k = 0; k < kItems; ++k) {
        const int position = (threadIdx.x + k * blockDim.x) >> p.log_rows;
        body(&slots[position], start + position * p.inner, position < length);
      }
    } else {
      constexpr bool kPowerOfTwo = (kItems & (kItems - 1)) == 0;
      const SharedRow<T, kItems> slots{tile};
      const uint32_t rows = min(p.rows - first_row, int64_t{1} << p.log_rows);
      const uint32_t gap = p.slots - p.length;
      T* const first = &slots[threadIdx.x * kGroup];
      const uint32_t step = &slots[blockDim.x * kGroup] - &slots[0];
#pragma unroll 8
      for (int k = 0; k < kItems / kGroup; ++k) {
        const uint32_t slot = (threadIdx.x + k * blockDim.x) * kGroup;
        const uint32_t row =
            kPowerOfTwo ? slot >> p.log_slots : slot / kItems >> (p.log_slots - ceil_log2(kItems));
        const bool packed = kLayout == Layout::kPacked;
        body(kPowerOfTwo ? first + k * step : &slots[slot],
             first_row * p.length + (packed ? slot : slot - row * gap),
             packed || (row < rows && slot - row * p.slots < p.length));
      }
    }
  }

  __device__ __forceinline__ void load(char* values, Bits padding) const {
    const auto* input = static_cast<const Bits*>(p.args.input);
    using Group = Vector<Bits, kWidth>;
    visit<Bits, kWidth>(values, p.value_pitch, [&](Bits* slot, int64_t at, bool present) {
      if constexpr (sizeof(Group) < 4) {
        *slot = present ? input[at] : padding;
      } else if (present) {
        __pipeline_memcpy_async(slot, input + at, sizeof(Group));
      } else {
        vector_at<kWidth>(slot) = Group::of([&](int) { return padding; });
      }
    });
    __pipeline_commit();
    __pipeline_wait_prior(0);
  }

  template <class From, int kGroup, class To>
  __device__ __forceinline__ void write(char* tile, int pitch, To* out) const {
    visit<From, kGroup>(tile, pitch, [&](const From* slot, int64_t at, bool present) {
      const Vector<From, kGroup> held = vector_at<kGroup>(slot);
      if (present)
        vector_at<kGroup>(out + at) = Vector<To, kGroup>::of([&](int i) { return held[i]; });
    });
  }

  __device__ __forceinline__ void store(char* values, char* positions) const {
    write<Bits, kWidth>(values, p.value_pitch, static_cast<Bits*>(p.args.values));
    void* const indices = p.args.indices.data;
    if (p.args.indices.wide) {
      write<uint32_t, kVectors ? 2 : 1>(positions, p.word_pitch, static_cast<uint64_t*>(indices));
    } else {
      write<uint32_t, kVectors ? 4 : 1>(positions, p.word_pitch, static_cast<uint32_t*>(indices));
    }
  }
};

template <int kItems, class Bits, class Body>
__device__ __forceinline__ void with_transfer(const Params<Bits>& p, const Body& body) {
  if (p.inner > 1) return body(Transfer<Bits, kItems, Layout::kStrided>{p});
  if (!p.vectors) return body(Transfer<Bits, kItems, Layout::kElements>{p});
  if (p.length == p.slots && blockIdx.x < p.rows >> p.log_rows) {
    return body(Transfer<Bits, kItems, Layout::kPacked>{p});
  }
  body(Transfer<Bits, kItems, Layout::kVectors>{p});
}

// Neighbouring threads write neighbouring addresses: slots, or the rows of a strided tile.
template <class Bits, int kItems>
__device__ __forceinline__ void store_picks(const Params<Bits>& p, char* values, char* positions) {
  const uint32_t count = p.picked.picks.count;
  if (p.inner == 1 && !p.picked.picks.depend_on_nans()) {
    const int64_t first_row = int64_t{blockIdx.x} << p.log_rows;
    const uint32_t slots = min(p.rows - first_row, int64_t{1} << p.log_rows) * count;
    Bits* const out = static_cast<Bits*>(p.picked.values) + first_row * count;
    return with_type(p.picked.indices.from(first_row * count), [&](auto* indices) {
#pragma unroll 4
      for (uint32_t i = threadIdx.x; i < slots; i += blockDim.x) {
        const uint32_t own_row = p.row_slots.divide(i),
                       rank = i - own_row * count + p.picked.picks.first;
        out[i] = SharedRow<Bits, kItems>{values + own_row * p.value_pitch}[rank];
        indices[i] = SharedRow<uint32_t, kItems>{positions + own_row * p.word_pitch}[rank];
      }
    });
  }
  const int log_count = 32 - __clz(count - 1);
#pragma unroll 1
  for (uint32_t i = threadIdx.x; i < 1u << (log_count + p.log_rows); i += blockDim.x) {
    const uint32_t own_row = p.inner > 1 ? i & ((1 << p.log_rows) - 1) : i >> log_count;
    const uint32_t slot = p.inner > 1 ? i >> p.log_rows : i & ((1 << log_count) - 1);
    const int64_t row = (int64_t{blockIdx.x} << p.log_rows) + own_row;
    if (slot >= count || row >= p.rows) continue;
    const SharedRow<Bits, kItems> sorted{values + own_row * p.value_pitch};
    const SharedRow<uint32_t, kItems> from{positions + own_row * p.word_pitch};
    p.picked.put_from_sorted(
        p.picked.origin(row), slot, p.length, p.order, [&](uint32_t rank) { return sorted[rank]; },
        [&](uint32_t rank) { return from[rank]; });
  }
}

template <class Bits, bool kFloat, int kItems>
__global__ __launch_bounds__(SortTuning::kMaxThreads) void sort_rows(
    const __grid_constant__ Params<Bits> p) {
  await_earlier_kernels();
  extern __shared__ uint4 shared[];
  char* const positions = reinterpret_cast<char*>(shared);
  char* const values = positions + (p.word_pitch << p.log_rows);
  const int log_threads = p.log_slots - ceil_log2(kItems);
  const int row = threadIdx.x >> log_threads, row_threads = 1 << log_threads;
  RowSort<Bits, kFloat, kItems> sort{{static_cast<int>(threadIdx.x) & (row_threads - 1),
                                      row_threads,
                                      {positions + row * p.word_pitch},
                                      p.one},
                                     {values + row * p.value_pitch},
                                     p.order,
                                     p.length,
                                     p.log_slots};
  sort.order.sign = kFloat ? KeyOrder<Bits>::kSign : 0;  // as a constant, it folds

  with_transfer<kItems>(p, [&](const auto& transfer) { transfer.load(values, sort.padding()); });
  __syncthreads();
  sort.run();
  if (p.picked.values) return store_picks<Bits, kItems>(p, values, positions);
  with_transfer<kItems>(p, [&](const auto& transfer) { transfer.store(values, positions); });
}

template <class Bits, bool kFloat, int kItems = SortTuning::long_items(sizeof(Bits))>
auto kernel_for(int items) {
  constexpr int kFewer = kItems - SortTuning::item_step(sizeof(Bits));
  if (items == kItems) return sort_rows<Bits, kFloat, kItems>;
  if constexpr (2 * kFewer > SortTuning::long_items(sizeof(Bits))) {
    return kernel_for<Bits, kFloat, kFewer>(items);
  } else {
    return sort_rows<Bits, kFloat, SortTuning::kShortItems>;
  }
}

void launch_network(const Stream& stream, const SortProblem& problem, const SortArgs& args,
                    const Picked& picked) {
  const NetworkShape shape(problem, stream.target);
  switch_bits(size_of(problem.dtype), [&](auto zero) {
    using Bits = decltype(zero);
    const int width =
        std::max<int>(chunk_vector_bytes(shape.items, sizeof(Bits)) / sizeof(Bits), 4);
    const Params<Bits> params{args,
                              {problem.dtype, args.descending},
                              problem.rows(),
                              problem.inner,
                              static_cast<int>(problem.length),
                              static_cast<int>(shape.slots),
                              shape.log_slots,
                              shape.log_rows,
                              static_cast<int>(shape.value_pitch),
                              static_cast<int>(shape.word_pitch),
                              problem.length % width == 0 && is_aligned(args.input, 16) &&
                                  is_aligned(args.values, 16) && is_aligned(args.indices.data, 16),
                              1,
                              picked,
                              Divisor(std::max<int64_t>(picked.picks.count, 1))};
    const auto kernel = is_float(problem.dtype) ? kernel_for<Bits, (sizeof(Bits) > 1)>(shape.items)
                                                : kernel_for<Bits, false>(shape.items);
    launch(stream, kernel, ceil_div(problem.rows(), int64_t{1} << shape.log_rows), shape.threads,
           shape.shared_bytes, params);
  });
}

}  // namespace

void sort_by_network(const Stream& stream, const SortProblem& problem, const SortArgs& args) {
  launch_network(stream, problem, args, {});
}

void pick_by_network(const Stream& stream, const SortProblem& problem, const void* input,
                     bool descending, const Picked& out) {
  launch_network(stream, problem, {input, nullptr, {}, descending}, out);
}

}  // namespace baracuda::gpu
