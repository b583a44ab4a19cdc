// The folds that add.
#include "graph/cuda/aggregate.cuh"

namespace baracuda::gpu {

void sum_messages(const Stream& stream, const AggregateProblem& p, const AggregateArgs& args,
                  void* workspace) {
  switch_float(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto fold = p.fold == Fold::kSum     ? fold_messages<T, Fold::kSum>
                      : p.fold == Fold::kGated ? fold_messages<T, Fold::kGated>
                                               : fold_messages<T, Fold::kWinners>;
    fold(stream, p, args, workspace);
  });
}

}  // namespace baracuda::gpu
