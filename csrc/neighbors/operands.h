// The checks of the searches' arguments.
#pragma once

#include "binding/call.h"
#include "neighbors/inputs.h"

namespace baracuda::neighbors {

using OptionalTensor = std::optional<Tensor>;

// Checks arguments, and owns any copies that the `Inputs` point into.
class Operands {
 public:
  explicit Operands(const Call& call) : call_(call) {}

  Points points(const char* name, const Tensor& tensor, const char* batch_name,
                const OptionalTensor& batch, int64_t examples);
  Inputs inputs(const Tensor& points, const OptionalTensor& queries, const OptionalTensor& batch,
                const OptionalTensor& query_batch, std::optional<int64_t> num_examples, bool loop);
  // `num_examples` becomes the number of cells or rows of flags, if there is one for each example.
  Cells cells(const Tensor& cell, const OptionalTensor& pbc, int64_t axes,
              std::optional<int64_t>& num_examples) const;

  void require_not_negative(const char* name, std::optional<int64_t> size) const;

 private:
  const Call& call_;
  std::vector<Operand> batches_;
};

}  // namespace baracuda::neighbors
