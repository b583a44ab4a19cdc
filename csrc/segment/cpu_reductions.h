// Each reduction as the CPU kernels run it: a shared reducer, and what becomes of its results.
// `with_writer(body)` calls `body(write)`, and `write(cell, state)` stores one result. The choice
// of writer is thus made outside the loops that use it.
#pragma once

#include "primitives/reducers.h"
#include "segment/cpu.h"

namespace baracuda::cpu {

// Calls `merge(left, right)` so that item 0 gathers all `count` items, in order, as a tree.
template <class Merge>
void for_each_pair(int64_t count, const Merge& merge) {
  for (int64_t step = 1; step < count; step *= 2) {
    for (int64_t left = 0; left + step < count; left += 2 * step) merge(left, left + step);
  }
}

// One column of a segment that has rows.
struct Cell {
  int64_t segment, column;
  int64_t offset;  // in the output
  int64_t rows;    // for a mean
};

// kAdd, kSum and kMean.
template <class T>
struct Summation {
  using A = Accumulator<T>;

  template <class Body>
  void with_writer(const Body& body) const {
    const auto add_to = [&](auto* out) {
      body([out, alpha = args.alpha.as<A>()](Cell cell, A sum) {
        using Out = std::remove_pointer_t<decltype(out)>;
        out[cell.offset] = Out(add(A(out[cell.offset]), multiply(alpha, sum)));
      });
    };
    if constexpr (kIsHalf<T>) {
      if (problem.widens) return add_to(static_cast<float*>(args.out.data));
    }
    T* out = static_cast<T*>(args.out.data);
    if (problem.op == SegmentOp::kAdd) return add_to(out);
    if constexpr (!std::is_integral_v<T>) {
      if (problem.op == SegmentOp::kMean) {
        return body([out](Cell cell, A sum) { out[cell.offset] = T(sum / A(cell.rows)); });
      }
    }
    body([out](Cell cell, A sum) { out[cell.offset] = T(sum); });
  }

  Sum<A> reducer;
  const SegmentProblem& problem;
  const SegmentArgs& args;
};

template <class T>
struct Multiplication {
  template <class Body>
  void with_writer(const Body& body) const {
    body([out = out](Cell cell, Accumulator<T> product) { out[cell.offset] = T(product); });
  }

  Product<Accumulator<T>> reducer;
  T* out;
};

// kMax and kMin.
template <class T, class Row>
struct Comparison {
  template <class Body>
  void with_writer(const Body& body) const {
    body([*this](Cell cell, auto best) {
      values[cell.offset] = T(reducer.value(best));
      positions[cell.offset] = best.row;
    });
  }

  Extremum<Accumulator<T>, Row> reducer;
  T* values;
  int64_t* positions;
};

// The first half of a softmax writes a table of scales, by which the second normalises each row.
template <class T>
struct Normalisation {
  using A = Accumulator<T>;
  using Scale = typename SoftmaxScale<A>::State;

  template <class Body>
  void with_writer(const Body& body) const {
    body([*this](Cell cell, Scale scale) { scales[cell.segment * columns + cell.column] = scale; });
  }

  void normalise_rows(const SegmentProblem& problem, const SegmentArgs& args) const {
    const T* source = static_cast<const T*>(args.source.data);
    map_rows<T>(problem, args,
                [*this, source, stride = args.source.row_stride](int64_t row, int64_t id) {
                  return [reducer = reducer, values = source + row * stride,
                          scale = scales + id * columns](int64_t column, int64_t offset) {
                    return T(reducer.normalise(A(values[offset]), scale[column]));
                  };
                });
  }

  SoftmaxScale<A> reducer;
  Scale* scales;
  int64_t columns;
};

}  // namespace baracuda::cpu
