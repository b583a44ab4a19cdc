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

// A value of each of a lane's edges and columns.
template <class A>
using Values = A[kEdges][kVectorWidth<A>];

template <class A, class Value>
__device__ __forceinline__ void assign(Values<A>& values, const Value& value) {
  unrolled<kEdges>(
      [&](int e) { unrolled<kVectorWidth<A>>([&](int i) { values[e][i] = value(e, i); }); });
}

// A lane's part of the shared memory. No other lane touches it, so nothing waits for a barrier.
template <class A>
class LaneMemory {
  static constexpr int kWidth = kVectorWidth<A>;
  using Columns = Vector<A, kWidth>;

 public:
  __device__ explicit LaneMemory(int units) : warp_(threadIdx.x / 32 * units * kUnitBytes) {}

  // Item `i` of those that start at a unit.
  template <class T = Columns>
  __device__ __forceinline__ T& at(int unit, int i = 0) const {
    extern __shared__ uint4 memory[];
    char* first = reinterpret_cast<char*>(memory) + warp_ + unit * kUnitBytes;
    return reinterpret_cast<T*>(first)[i * 32 + threadIdx.x % 32];
  }

  __device__ __forceinline__ char*& address(int table) const { return at<char*>(0, table); }

  __device__ __forceinline__ void keep(int unit, const Values<A>& values) const {
    unrolled<kEdges>(
        [&](int e) { at(unit, e) = Columns::of([&](int i) { return values[e][i]; }); });
  }

  // Calls `use(e, i, value)` for each edge and column.
  template <class Use>
  __device__ __forceinline__ void visit(Location from, const A* numbers, const Use& use) const {
    const auto each = [&](const auto& value) {
      unrolled<kEdges>([&](int e) { unrolled<kWidth>([&](int i) { use(e, i, value(e, i)); }); });
    };
    const auto each_vector = [&](auto zero) {
      Vector<decltype(zero), kWidth> rows[kEdges];
      unrolled<kEdges>([&](int e) { rows[e] = at<Vector<decltype(zero), kWidth>>(from.at, e); });
      each([&](int e, int i) { return static_cast<A>(rows[e][i]); });
    };
    if (from.form == Form::kVectors) {
      each_vector(A{});
    } else if (from.form == Form::kNumber) {
      each([number = numbers[from.at]](int, int) { return number; });
    } else if (from.form == Form::kVector) {
      each([columns = at(from.at)](int, int i) { return columns[i]; });
    } else if (from.form == Form::kScalars) {
      each([&](int e, int) { return at<A>(from.at, e); });
    } else if (sizeof(A) == 8 || from.form == Form::kElements) {
      each([&](int e, int i) { return at<A>(from.at, e * kWidth + i); });
    } else if constexpr (sizeof(A) == 4) {
      from.form == Form::kFloat16 ? each_vector(Float16{}) : each_vector(BFloat16{});
    }
  }

  __device__ __forceinline__ void read(Location from, const A* numbers, Values<A>& values) const {
    visit(from, numbers, [&](int e, int i, A value) { values[e][i] = value; });
  }

  // Starts to copy a lane's columns of kRows rows. For a column that it lacks it takes its first
  // again, since the steps are slower on some junk.
  template <int kRows>
  __device__ __forceinline__ void stage(const Input& input, const char* first,
                                        const uint32_t (&rows)[kRows], int count,
                                        uint32_t spread) const {
    const Table& table = input.table;
    const Form form = input.location.form;
    const int unit = input.location.at;
    if (input.by_vectors) {
      const auto copy = [&](auto vector) {
        unrolled<kRows>([&](int r) {
          const char* from = first + uint64_t{rows[r]} * static_cast<uint32_t>(table.row_stride);
          __pipeline_memcpy_async(&at<decltype(vector)>(unit, r), from, sizeof(vector));
        });
      };
      return kRows == 1 || form == Form::kVectors ? copy(uint4{}) : copy(uint2{});
    }
    const char* from[kRows];
    unrolled<kRows>([&](int r) { from[r] = first + rows[r] * table.row_stride; });
    if (kRows > 1 && form == Form::kScalars) {
      stage_elements<kRows>(table.dtype, &at<A>(unit), 32, [&](int r) { return from[r]; });
    } else {
      A* to = kRows > 1 ? &at<A>(unit) : reinterpret_cast<A*>(&at(unit));
      const int64_t step = spread * table.strides[0];
      stage_elements<kRows * kWidth>(table.dtype, to, kRows > 1 ? 32 : 1, [&](int i) {
        return from[i / kWidth] + (i % kWidth < count ? i % kWidth * step : 0);
      });
    }
  }

 private:
  template <int kCount, class Address>
  __device__ __forceinline__ static void stage_elements(DType dtype, A* to, int step,
                                                        const Address& address) {
    switch_table<A>(dtype, [&](auto zero) {
      using T = decltype(zero);
      if constexpr (std::is_same_v<T, A>) {
        unrolled<kCount>(
            [&](int i) { __pipeline_memcpy_async(to + i * step, address(i), sizeof(A)); });
      } else {
        Builtin<sizeof(T)> loaded[kCount];
        unrolled<kCount>([&](int i) {
          loaded[i] = __ldg(reinterpret_cast<const Builtin<sizeof(T)>*>(address(i)));
        });
        unrolled<kCount>([&](int i) { to[i * step] = static_cast<float>(bit_cast<T>(loaded[i])); });
      }
    });
  }

  const uint32_t warp_;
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
