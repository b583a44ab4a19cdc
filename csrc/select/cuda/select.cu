// The steps of each variant.
#include "select/blend.h"
#include "select/plan.h"
#include "sort/cuda/transpose.cuh"

namespace baracuda::gpu {
namespace {

// A thread fills one slot from sorted rows. If those are the keys of `prefix`, it has their
// positions.
template <class Bits>
__global__ void pick_from_sorted(const __grid_constant__ Picked out, int64_t rows,
                                 const __grid_constant__ Picked sorted, MutableIndices prefix,
                                 KeyOrder<Bits> order) {
  await_earlier_kernels();
  const int64_t row = global_thread() / out.picks.count;
  if (row >= rows) return;
  const int64_t start = sorted.origin(row);
  out.put_from_sorted(
      out.origin(row), global_thread() - row * out.picks.count, sorted.picks.count, order,
      [&](int64_t rank) { return static_cast<const Bits*>(sorted.values)[start + rank]; },
      [&](int64_t rank) {
        const int64_t position = sorted.indices[start + rank];
        return prefix.data ? prefix[start + position] : position;
      });
}

template <class T>
__global__ void blend_pairs(const Blend job) {
  await_earlier_kernels();
  if (global_thread() < job.outer * job.inner) blend_one<T>(job, global_thread());
}

}  // namespace

void select(const Stream& stream, Variant variant, const SelectProblem& p, const SelectArgs& args,
            void* scratch) {
  const Picked& out = args.out;
  if (variant == Variant::kDirect) return select_by_threads(stream, p, args);
  if (variant == Variant::kNetwork)
    return pick_by_network(stream, p, args.input, args.descending, out);
  if (is_whole_sort(p)) {
    return sort(stream, fastest_sort(p, stream.target), p,
                {args.input, out.values, out.indices, args.descending}, scratch);
  }
  if (variant == Variant::kWarp) return select_by_warps(stream, p, args);

  Workspace workspace(scratch);
  const SelectBuffers buffers(workspace, variant, p, stream.target);
  if (sorts_into_prefix(variant, p, stream.target)) {
    return sort(stream, fastest_sort(p, stream.target), p,
                {args.input,
                 buffers.sorted.values,
                 buffers.sorted.indices,
                 args.descending,
                 {out.values, out.indices, p.picks.count}},
                buffers.scratch);
  }
  switch_bits(size_of(p.dtype), [&](auto zero) {
    using Bits = decltype(zero);
    const void* input = p.inner > 1 ? buffers.transposed : args.input;
    if (p.inner > 1) {
      transpose(stream, static_cast<const Bits*>(args.input),
                static_cast<Bits*>(buffers.transposed), p.outer, p.length, p.inner, p.inner);
    }
    const Spans spans = spans_of({p.rows(), p.length, 1, p.dtype}, input);
    if (variant == Variant::kRadix)
      return select_by_digits(stream, p, {input, out, args.descending});
    if (variant == Variant::kSampled)
      return select_by_sampling(stream, spans, out, args.descending, buffers.scratch);
    if (variant == Variant::kCompacted) {
      select_by_sampling(stream, spans, buffers.last, args.descending, buffers.scratch);
      compact_prefix(stream, spans, args.descending, buffers.last, p.sorted ? buffers.prefix : out,
                     buffers.scratch);
      if (!p.sorted) return;
      input = buffers.prefix.values;
    }
    sort(stream, fastest_sort(buffers.to_sort, stream.target), buffers.to_sort,
         {input, buffers.sorted.values, buffers.sorted.indices, args.descending}, buffers.scratch);
    launch_threads(stream, pick_from_sorted<Bits>, p.rows() * p.picks.count, out, p.rows(),
                   buffers.sorted, buffers.prefix.indices,
                   KeyOrder<Bits>(p.dtype, args.descending));
  });
}

void blend(const Stream& stream, const Blend& job) {
  switch_element(job.dtype, [&](auto zero) {
    launch_threads(stream, blend_pairs<decltype(zero)>, job.outer * job.inner, job);
  });
}

}  // namespace baracuda::gpu
