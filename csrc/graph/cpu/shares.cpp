// Attention shares on the CPU, where a team is one thread.
#include "graph/shares.h"

#include "primitives/cpu/parallel.h"

namespace baracuda::cpu {
namespace {

struct Alone {
  static constexpr int kSize = 1;
  template <class>
  using Total = double;

  int rank() const { return 0; }
  template <class A, class Combine>
  A combine(A value, const Combine&) const {
    return value;
  }
};

}  // namespace

void share(ShareStep step, const ShareArgs& args) {
  constexpr int kEdgeCost = 16;  // in elements that are only moved
  const int64_t degree = args.graph.edge_count / (int64_t{args.graph.target_count} + 1);
  switch_share_item(step, args.dtype, [&](auto* kind) {
    using Item = std::remove_pointer_t<decltype(kind)>;
    parallel_for(share_items(args), kEdgeCost * (degree + 1), [args](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) Item(args, item).run(Alone{});
    });
  });
}

}  // namespace baracuda::cpu
