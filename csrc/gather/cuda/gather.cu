// index_select and the mean's backward on the GPU.
#include "gather/cuda/plan.h"
#include "gather/cuda/shares.cuh"

namespace baracuda::gpu {

void gather(const Stream& stream, Variant variant, const GatherProblem& p, const GatherArgs& args,
            void* scratch) {
  Workspace workspace(scratch);
  const GatherBuffers buffers(workspace, p, stream.target, variant);
  GatherParams params{p, args.out, args.ids, {}, variant == Variant::kSwept};
  Grouping grouping = args.grouping;
  if (variant == Variant::kGrouped) {
    grouping = buffers.groups.grouping(stream, p, args.ids, args.grouping);
    params = {p, args.out, {grouping.ids}, grouping.rows};
  }
  Matrix table = args.source;
  if (p.divides) {
    count_rows(stream, args.ids, grouping, p.rows, p.segments, buffers.counts);
    const Indices counts{buffers.counts.data, buffers.counts.wide};
    if (!buffers.divide_first) return gather_shares(stream, params, table, counts);
    table = scratch_table(buffers.divided, p);
    RowProblem whole_table = p;
    whole_table.rows = p.segments;
    gather_shares(stream, {whole_table, table, {}, {}}, args.source, counts);
  }
  switch_bits(size_of(p.dtype),
              [&](auto zero) { launch_gather<Copy, decltype(zero)>(stream, params, table); });
}

}  // namespace baracuda::gpu
