// The largest or smallest message.
#include "graph/cuda/aggregate.cuh"

namespace baracuda::gpu {

void pick_messages(const Stream& stream, const AggregateProblem& p, const AggregateArgs& args,
                   void* workspace) {
  switch_float(p.dtype, [&](auto zero) {
    fold_messages<decltype(zero), Fold::kExtremum>(stream, p, args, workspace);
  });
}

}  // namespace baracuda::gpu
