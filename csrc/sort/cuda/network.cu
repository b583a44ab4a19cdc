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
  int length, gap, log_slots, log_rows, value_pitch, word_pitch;
  uint32_t half_over_length;  // times 2^32, rounded up: divides exactly within a block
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

  // Calls body(slot, element, present) for each of the thread's groups of kGroup elements of
  // `array`.
  template <class T, int kGroup, class Element, class Body>
  __device__ __forceinline__ void visit(char* tile, int pitch, Element* array,
                                        const Body& body) const {
    const int64_t first_row = int64_t{blockIdx.x} << p.log_rows;
    // Unrolled whole, these loops would take more registers than the sort does.
    [[maybe_unused]] constexpr int kUnroll = kItems > 8 ? kItems / 4 : kItems;
    // Read anew in each visit, or the load's addresses would stay in registers all through the
    // sort.
    uint32_t thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    if constexpr (kLayout == Layout::kStrided) {
      const int own_row = thread & ((1 << p.log_rows) - 1);
      const int64_t row = first_row + own_row, outer = row / p.inner;
      const SharedRow<T, kItems> slots{tile + own_row * pitch};
      const uint32_t length = row < p.rows ? p.length : 0, step = blockDim.x >> p.log_rows;
      uint32_t position = thread >> p.log_rows;
      array += (outer * p.length + position) * p.inner + (row - outer * p.inner);
#pragma unroll kUnroll
      for (int k = 0; k < kItems; ++k, position += step, array += step * p.inner)
        body(&slots[position], array, position < length);
    } else if constexpr (kLayout == Layout::kPacked) {
      constexpr bool kEvenSteps = (kItems & (kItems - 1)) == 0;
      const SharedRow<T, kItems> slots{tile};
      T* const first = &slots[thread * kGroup];
      const uint32_t step = &slots[blockDim.x * kGroup] - &slots[0];
#pragma unroll 8
      for (int k = 0; k < kItems / kGroup; ++k) {
        const uint32_t slot = (thread + k * blockDim.x) * kGroup;
        body(kEvenSteps ? first + k * step : &slots[slot], array + (first_row * p.length + slot),
             true);
      }
    } else {
      // A warp takes a stretch of the block's elements, so its addresses differ by constants.
      const uint32_t first = thread / 32 * 32 * kItems + thread % 32 * kGroup;
      const int left = min(p.rows - first_row, int64_t{1} << p.log_rows) * p.length - first;
      if (left <= 0) return;
      const SharedRow<T, kItems> slots{tile};
      array += first_row * p.length + first;
#pragma unroll kUnroll
      for (int done = 0; done < 32 * kItems; done += 32 * kGroup) {
        const uint32_t at = first + done, row = __umulhi(2 * at, p.half_over_length);
        body(&slots[at + row * p.gap], array + done, done < left);
      }
    }
  }

  __device__ __forceinline__ void load(char* values, const SharedRow<Bits, kItems>& own_row,
                                       int thread, Bits padding) const {
    if (kLayout != Layout::kPacked && p.gap > 0) {
      Bits blank[kItems];
#pragma unroll
      for (Bits& item : blank) item = padding;
      own_row.store(thread, blank);
      __syncthreads();
    }
    visit<Bits, kWidth>(values, p.value_pitch, static_cast<const Bits*>(p.args.input),
                        [&](Bits* slot, const Bits* element, bool present) {
                          if constexpr (kWidth * sizeof(Bits) < 4) {
                            const Bits value = present ? __ldg(element) : padding;
                            if (present) *slot = value;
                          } else if (present) {
                            __pipeline_memcpy_async(slot, element, kWidth * sizeof(Bits));
                          }
                        });
    __pipeline_commit();
    __pipeline_wait_prior(0);
  }

  template <class From, int kGroup, class To>
  __device__ __forceinline__ void write(char* tile, int pitch, To* out) const {
    visit<From, kGroup>(tile, pitch, out, [&](const From* slot, To* element, bool present) {
      // Finding the address outside the condition keeps that from becoming a branch, and the next
      // slot's load from waiting for this one's.
      uint32_t address = __cvta_generic_to_shared(slot);
      if constexpr (kLayout != Layout::kPacked) asm volatile("" : "+r"(address));
      if (!present) return;
      const auto held = vector_at<kGroup>(static_cast<From*>(__cvta_shared_to_generic(address)));
      vector_at<kGroup>(element) = Vector<To, kGroup>::of([&](int i) { return held[i]; });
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
  if (p.gap == 0 && blockIdx.x < p.rows >> p.log_rows) {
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
__global__ __launch_bounds__(SortTuning::resident_threads(sizeof(Bits), kItems)) void sort_rows(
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

  with_transfer<kItems>(p, [&](const auto& transfer) {
    transfer.load(values, sort.row, sort.network.thread, sort.padding());
  });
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
                              static_cast<int>(shape.slots - problem.length),
                              shape.log_slots,
                              shape.log_rows,
                              static_cast<int>(shape.value_pitch),
                              static_cast<int>(shape.word_pitch),
                              static_cast<uint32_t>(ceil_div(int64_t{1} << 31, problem.length)),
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
