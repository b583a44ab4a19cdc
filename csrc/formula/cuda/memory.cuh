// Moves a lane's values between the tables, its warp's shared memory and its registers.
#pragma once

#include <cuda_pipeline.h>

#include "formula/cuda/plan.cuh"

namespace baracuda::gpu {

template <int kCount, class Body>
__device__ __forceinline__ void unrolled(const Body& body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

// As switch_float, for a table of a pass that computes in `A`.
template <class A, class Body>
__device__ __forceinline__ void switch_table(DType dtype, const Body& body) {
  if (dtype == (sizeof(A) == 4 ? DType::kFloat32 : DType::kFloat64)) return body(A{});
  if constexpr (sizeof(A) == 8) {
    if (dtype == DType::kFloat32) return body(float{});
  }
  if (dtype == DType::kFloat16) return body(Float16{});
  body(BFloat16{});
}

// Copies if `wanted`, and otherwise writes zeros, which needs no branch. What is read `kOnce` is
// the first to leave L2.
template <bool kOnce = false, class T>
__device__ __forceinline__ void start_copy(bool wanted, T* to, const char* from) {
#if __CUDA_ARCH__ >= 800
  const uint32_t address = __cvta_generic_to_shared(to);
  if constexpr (kOnce && sizeof(T) == 16 && __CUDA_ARCH__ == 900) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    // ptxas makes an illegal instruction of this if it splits a uniform register off the address.
    // It cannot split a minimum.
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                     min(address, 0xffffffu)),
                 "l"(from), "r"(wanted ? 16 : 0), "l"(policy)
                 : "memory");
    return;
  }
#define BARACUDA_COPY(cache)                                                         \
  asm volatile(                                                                      \
      "{ .reg .pred skip; setp.eq.u32 skip, %0, 0;"                                  \
      "cp.async." cache ".shared.global [%1], [%2], %3, skip; }" ::"r"(int{wanted}), \
      "r"(address), "l"(from), "n"(sizeof(T))                                        \
      : "memory")
  if constexpr (sizeof(T) == 16) {
    BARACUDA_COPY("cg");
  } else {
    BARACUDA_COPY("ca");
  }
#undef BARACUDA_COPY
#else
  *to = wanted ? *reinterpret_cast<const T*>(from) : T{};
#endif
}

template <class A, int kWidth, class Value>
__device__ __forceinline__ void assign(A (&values)[kEdges][kWidth], const Value& value) {
  unrolled<kEdges>([&](int e) { unrolled<kWidth>([&](int i) { values[e][i] = value(e, i); }); });
}

// What a lane seldom needs, and so keeps out of its registers.
struct alignas(8) LaneFacts {
  uint32_t lane;  // among those of the whole row
  int lanes_after_leader;
};

// A lane's part of the shared memory. From others' parts it reads only the fetched rows, and the
// scalars of its leader: the team's first lane in the same run.
template <class A>
class LaneMemory {
  static constexpr int kWidth = kVectorWidth<A>;
  using Columns = Vector<A, kWidth>;
  using Values = A[kEdges][kWidth];

 public:
  __device__ explicit LaneMemory(int units) {
    extern __shared__ __align__(kUnitBytes) char memory[];
    first_ = __cvta_generic_to_shared(memory) + threadIdx.x / 32 * units * kUnitBytes +
             threadIdx.x % 32 * 16;
    asm volatile("" : "+r"(first_));  // or the compiler works it out again for every instruction
  }

  // Item `i` of those that start at a unit. The lanes' items of one number lie side by side.
  template <class T = Columns>
  __device__ __forceinline__ T& at(int unit, int i = 0) const {
    uint32_t address = first_ + unit * kUnitBytes;
    if constexpr (sizeof(T) < 16) address -= first_ % kUnitBytes / 16 * (16 - sizeof(T));
    return static_cast<T*>(__cvta_shared_to_generic(address))[i * 32];
  }

  __device__ __forceinline__ LaneFacts& facts() const { return at<LaneFacts>(0); }
  __device__ __forceinline__ char*& address(int table) const {
    return at<char*>(0, kFirstAddress + table);
  }

  // The row that the edge which this lane fetched has in a table at the source, or at the edge.
  __device__ __forceinline__ uint32_t& fetched_row(bool at_edge) const {
    return at<uint32_t>(0, 2 * kFetchedRows + at_edge);
  }

  // Those that kEdges lanes fetched, from `first` on in this lane's batch.
  __device__ __forceinline__ const uint32_t* fetched_rows(int first) const {
    return &fetched_row(false) - threadIdx.x % GraphTuning::kBatch + first;
  }

  __device__ __forceinline__ void keep(int unit, const Values& values) const {
    unrolled<kEdges>(
        [&](int e) { at(unit, e) = Columns::of([&](int i) { return values[e][i]; }); });
  }

  // Calls `use(e, i, value)` for each edge and column.
  template <Form kForm, class Use>
  __device__ __forceinline__ void visit(int unit, const A* numbers, const Use& use) const {
    const auto each = [&](const auto& value) {
      unrolled<kEdges>([&](int e) { unrolled<kWidth>([&](int i) { use(e, i, value(e, i)); }); });
    };
    const auto each_vector = [&](auto zero) {
      Vector<decltype(zero), kWidth> rows[kEdges];
      unrolled<kEdges>([&](int e) { rows[e] = at<Vector<decltype(zero), kWidth>>(unit, e); });
      each([&](int e, int i) { return static_cast<A>(rows[e][i]); });
    };
    if constexpr (kForm == Form::kVectors) {
      each_vector(A{});
    } else if constexpr (kForm == Form::kNumber) {
      each([number = numbers[unit]](int, int) { return number; });
    } else if constexpr (kForm == Form::kVector) {
      each([columns = at(unit)](int, int i) { return columns[i]; });
    } else if constexpr (kForm == Form::kScalars) {
      const A* leaders = &at<A>(unit) - facts().lanes_after_leader;
      each([&](int e, int) { return leaders[e * 32]; });
    } else if constexpr (kForm == Form::kElements) {
      each([&](int e, int i) { return at<A>(unit, e * kWidth + i); });
    } else if constexpr (sizeof(A) == 4) {
      each_vector(std::conditional_t<kForm == Form::kFloat16, Float16, BFloat16>{});
    } else {
      __builtin_unreachable();
    }
  }

  // The rest copy a lane's part of some rows, of which row 0 is at `first`. An asynchronous copy
  // takes a turn for each lane that asks for the same address, so idle lanes ask for none.

  template <class Whole, bool kOnce = false, int kRows>
  __device__ __forceinline__ void copy_vectors(uint32_t stride, const char* first,
                                               const uint32_t (&rows)[kRows], int count,
                                               int unit) const {
    asm("" : "+r"(stride));  // so that the product takes one instruction
    unrolled<kRows>([&](int r) {
      start_copy<kOnce>(count > 0, &at<Whole>(unit, r), first + uint64_t{rows[r]} * stride);
    });
  }

  // Takes `count` of kColumns elements of each row, and puts them `step` apart. Elements that must
  // be converted are waited for.
  template <int kColumns, int kRows>
  __device__ __forceinline__ static void copy_elements(const Table& table, const char* first,
                                                       const uint32_t (&rows)[kRows], int count,
                                                       uint32_t spread, A* to, int step,
                                                       bool waits = false) {
    const auto each = [&](const auto& body) {
      const char* from[kRows];
      unrolled<kRows>([&](int r) { from[r] = first + rows[r] * table.row_stride; });
      unrolled<kColumns>([&](int i) {
        unrolled<kRows>([&](int r) {
          body(i < count, r * kColumns + i, from[r]);
          from[r] += spread * table.strides[0];
        });
      });
    };
    switch_table<A>(table.dtype, [&](auto zero) {
      using T = decltype(zero);
      if (std::is_same_v<T, A> && !waits) {
        return each(
            [&](bool wanted, int i, const char* from) { start_copy(wanted, to + i * step, from); });
      }
      using Bits = Builtin<sizeof(T)>;
      Bits loaded[kRows * kColumns];
      each([&](bool wanted, int i, const char* from) {
        loaded[i] = __ldg(reinterpret_cast<const Bits*>(wanted ? from : first));
      });
      unrolled<kRows * kColumns>(
          [&](int i) { to[i * step] = static_cast<Accumulator<T>>(bit_cast<T>(loaded[i])); });
    });
  }

 private:
  uint32_t first_;  // the address of the lane's part of unit 0
};

// Writes `count` of a lane's columns to each of the first `row_count` of kRows rows.
template <class A, int kRows>
__device__ __forceinline__ void write_rows(const Output& output, const RowLayout& layout,
                                           char* first, const uint32_t (&rows)[kRows],
                                           int row_count, int count,
                                           const A (&values)[kRows][kVectorWidth<A>]) {
  constexpr int kWidth = kVectorWidth<A>;
  if (count == 0) return;
  char* to[kRows];
  unrolled<kRows>([&](int r) {
    to[r] = first + rows[r] * output.table.row_stride;
    asm("" : "+l"(to[r]));  // or the compiler works it out again for every store
  });
  switch_table<A>(output.table.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto row = [&](int r) { return reinterpret_cast<T*>(to[r]); };
    const auto value = [&](int r, int i) { return T(static_cast<Accumulator<T>>(values[r][i])); };
    if (layout.has_vectors && !output.sums_runs) {
      unrolled<kRows>([&](int r) {
        const auto columns = Vector<T, kWidth>::of([&](int i) { return value(r, i); });
        if (r < row_count) store_once(&vector_at<kWidth>(row(r)), columns);
      });
    } else {
      unrolled<kRows>([&](int r) {
        unrolled<kWidth>([&](int i) {
          if (r < row_count && i < count) store_once(row(r) + i * layout.spread, value(r, i));
        });
      });
    }
  });
}

}  // namespace baracuda::gpu
