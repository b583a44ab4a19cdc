// The native operator that each reduction gets. One that finds rows gets a second, without them.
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

  static Tensor run_without_rows(Tensor data, Tensor ids, int64_t segments, int64_t dim,
                                 std::optional<Tensor> grouping) {
    return kOperator.reduce(data, ids, segments, dim, grouping, true);
  }

  static void define(Library& m) {
    define_as(m, "",
              kHasRow ? ", SymInt empty_position=-1) -> (Tensor, Tensor)"
                      : ", bool deterministic) -> Tensor");
    if constexpr (kHasRow) define_as(m, kWithoutRows, ") -> Tensor");
  }
  static void implement(Library& m) {
    m.impl(name_with("").c_str(), TORCH_BOX(&run));
    if constexpr (kHasRow) m.impl(name_with(kWithoutRows).c_str(), TORCH_BOX(&run_without_rows));
  }

 private:
  static constexpr const char* kWithoutRows = "_values";

  static std::string name_with(const char* suffix) {
    return std::string("_") + kOperator.name + suffix;
  }
  static void define_as(Library& m, const char* suffix, const char* ending) {
    constexpr const char* kArguments =
        "(Tensor data, Tensor segment_ids, SymInt num_segments, int dim, Tensor? grouping";
    m.def((name_with(suffix) + kArguments + ending).c_str());
  }
};

}  // namespace baracuda
