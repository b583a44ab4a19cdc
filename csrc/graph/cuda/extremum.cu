// The largest or smallest message.
#include "graph/cuda/aggregate.cuh"

namespace baracuda::gpu {

void pick_messages(const Stream& stream, const AggregateProblem& p, const AggregateArgs& args,
                   void* workspace) {
  switch_float(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto fold = p.fold == Fold::kExtremeAndEdge ? fold_messages<T, Fold::kExtremeAndEdge>
                                                      : fold_messages<T, Fold::kExtremeValue>;
    fold(stream, p, args, workspace);
  });
}

}  // namespace baracuda::gpu
