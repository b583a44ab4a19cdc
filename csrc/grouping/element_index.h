// An operator's 3-D index, with an id for each element.
#pragma once

#include "binding/call.h"
#include "grouping/kernels.h"

namespace baracuda {

struct ElementIndex {
  ElementIndex(const Call& call, const Tensor& tensor, int64_t size)
      : call(call),
        operand(call.contiguous(call.operand("index", tensor, DTypes::kIndices))),
        size(size) {
    if (operand.rank != 3) fail(call.op, "the index must be 3-D, got ", to_string(operand.shape()));
    places = checked_elements(call.op, operand.shape_with(1, size));
  }

  ElementIds ids(MutableIndices out = {}) const {
    return {operand.lines(1), operand.indices(), size, out};
  }

  // Each element's place in the flat table.
  Operand numbered(bool wide) const {
    if (!wide && needs_wide_positions(places))
      fail(call.op, "int32 ids name fewer than 2^31 - 1 places, got ", places);
    Operand out = call.allocate({operand.numel}, wide ? DType::kInt64 : DType::kInt32);
    out.name = operand.name;
    number_elements(call.stream, ids(out.mutable_indices()));
    return out;
  }

  const Call& call;
  Operand operand;
  int64_t size, places;
};

}  // namespace baracuda
