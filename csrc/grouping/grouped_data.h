// The arguments of an operator that visits each segment's rows in order.
#pragma once

#include "grouping/paired_rows.h"
#include "primitives/spans.h"

namespace baracuda {

class GroupedData {
 public:
  GroupedData(const Call& call, const Tensor& data_tensor, DTypes allowed, const Tensor& ids,
              int64_t segments, int64_t wanted_dim, const std::optional<Tensor>& grouping)
      : data(call.contiguous(call.operand("data", data_tensor, allowed))),
        dim(call.checked_dim(data, wanted_dim)),
        rows_(call, data, dim, call.id_list("segment_ids", ids), segments, grouping) {
    if (call.stream.target.cuda && std::max(data.size(dim), segments) > Spans::kMaxGpuLength) {
      fail_unsupported(call.op, "a GPU takes at most ", Spans::kMaxGpuLength,
                       " rows and segments, got ", data.size(dim), " and ", segments);
    }
  }

  const Operand data;
  const int64_t dim;

  // Groups the ids if the caller has not, and calls `body(spans)` unless `out` is empty.
  template <class Body>
  void launch(const Operand& out, bool with_offsets, const Body& body) {
    const Stream& stream = rows_.call.stream;
    const RowProblem& p = rows_.problem;
    rows_.launch(out, [&](const RowArgs& args, Grouping given) {
      const Scratch scratch =
          rows_.call.allocate_workspace(bytes_for<Buffers>(p, stream.target, with_offsets));
      Workspace workspace(scratch.data());
      const Buffers buffers(workspace, p, stream.target, with_offsets);
      const Grouping grouping = buffers.grouping.grouping(stream, p, args.ids, given);
      if (with_offsets)
        find_offsets(stream, grouping.ids, p.rows, p.segments, {buffers.offsets, true});
      body(Spans{data.lines(dim), data.read(), grouping.ids, grouping.rows, buffers.offsets,
                 p.segments});
    });
  }

 private:
  struct Buffers {
    Buffers(Workspace& workspace, const RowProblem& p, const Target& target, bool with_offsets)
        : grouping(workspace, p, target),
          offsets(with_offsets ? workspace.take<int64_t>(p.segments + 1) : nullptr) {}

    GroupingBuffers grouping;
    int64_t* offsets;
  };

  PairedRows rows_;
};

}  // namespace baracuda
