// A reduction on the CPU: from the run-time dtype and variant to its kernels.
#pragma once

#include "fill/kernels.h"
#include "segment/cpu/grouped.h"
#include "segment/cpu/sum_in_output.h"

namespace baracuda::cpu {

inline void write_empty_segments(const ReduceProblem& p, const ReduceArgs& args) {
  const int64_t count = p.segments * p.columns;
  fill(FillArgs::dense(args.out.data, size_of(p.dtype), count, p.reducer.empty_bits));
  if (args.positions)
    fill(FillArgs::dense(args.positions, sizeof(int64_t), count, args.empty_position));
}

template <class T, class Reducer>
void normalise_rows(const ReduceProblem& p, const ReduceArgs& args, const void* table) {
  const auto* source = static_cast<const T*>(args.source.data);
  const auto* scales = static_cast<const typename Writer<T, Reducer>::Stored*>(table);
  map_rows<T>(p, args, false,
              [=, stride = args.source.row_stride, columns = p.columns](int64_t row, int64_t id) {
                return [values = source + row * stride, scale = scales + id * columns](
                           int64_t column, int64_t offset) {
                  return T(Reducer{}.normalise(Accumulator<T>(values[offset]), scale[column]));
                };
              });
}

template <class T, class Reducer, class Precise>
void reduce_as(Variant variant, const ReduceProblem& p, const ReduceArgs& args,
               Workspace& workspace) {
  if (variant == Variant::kGrouped) {
    const GroupedBuffers buffers(workspace, p);
    const Grouping grouping = buffers.groups.grouping({}, p, args.ids, args.grouping);
    return GroupedReduction<T, Reducer>(p, args, grouping, buffers).run();
  }
  if constexpr (Reducer::kAtomics == Atomics::kAdd) {
    if (sums_in_output(p)) return sum_in_output<T, Reducer, Precise>(p, args, {workspace, p});
  }
  reduce_directly<T, Reducer, Precise>(p, args, {workspace, p});
}

template <template <class, class, class> class R>
void reduce(const Stream&, Variant variant, const ReduceProblem& p, const ReduceArgs& args,
            void* scratch) {
  if (p.writes_empties()) write_empty_segments(p, args);
  if (p.rows == 0) return;
  Workspace workspace(scratch);
  void* const scales = take_scales(workspace, p);
  ReductionOf<R>::switch_types(p, [&](auto zero, auto wide) {
    using T = decltype(zero);
    using Reducer = typename ReductionOf<R>::template Reducer<T, decltype(wide)::value>;
    using Precise = typename ReductionOf<R>::template PreciseReducer<T, decltype(wide)::value>;
    reduce_as<T, Reducer, Precise>(variant, p, to_scales(p, args, scales), workspace);
    if constexpr (Reducer::kNormalises) normalise_rows<T, Reducer>(p, args, scales);
  });
}

}  // namespace baracuda::cpu
