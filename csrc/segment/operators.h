// The native operator that each reduction gets.
#pragma once

#include "segment/job.h"

namespace baracuda {

struct SegmentOperator {
  const char* name;
  const ReductionKernels& kernels;
  Ending ending = Ending::kStore;
  bool smallest = false;

  Tensor reduce(const Tensor& data, const Tensor& ids, int64_t segments, int64_t dim,
                const std::optional<Tensor>& grouping, bool deterministic) const;
  std::tuple<Tensor, Tensor> reduce_with_rows(const Tensor& data, const Tensor& ids,
                                              int64_t segments, int64_t dim,
                                              const std::optional<Tensor>& grouping,
                                              int64_t empty_position) const;
  std::string schema(bool has_row) const;
};

template <const SegmentOperator& kOperator, bool kHasRow>
struct NativeOperator {
  static auto run(Tensor data, Tensor ids, int64_t segments, int64_t dim,
                  std::optional<Tensor> grouping, std::conditional_t<kHasRow, int64_t, bool> last)
      -> std::conditional_t<kHasRow, std::tuple<Tensor, Tensor>, Tensor> {
    if constexpr (kHasRow) {
      return kOperator.reduce_with_rows(data, ids, segments, dim, grouping, last);
    } else {
      return kOperator.reduce(data, ids, segments, dim, grouping, last);
    }
  }

  static void define(Library& m) { m.def(kOperator.schema(kHasRow).c_str()); }
  static void implement(Library& m) {
    m.impl((std::string("_") + kOperator.name).c_str(), TORCH_BOX(&run));
  }
};

}  // namespace baracuda
