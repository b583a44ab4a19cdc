// One call of an operator on a graph: the checks of the graph, and rows as the kernels take them.
#pragma once

#include "binding/call.h"
#include "graph/plan.h"

// The arguments that name a graph. `by_source` is there for the operator's derivatives alone.
#define BARACUDA_EDGES_SCHEMA                                             \
  "Tensor sources, Tensor targets, Tensor by_target, Tensor? by_source, " \
  "SymInt num_sources, SymInt num_targets"
#define BARACUDA_EDGES_PARAMETERS                                                               \
  Tensor sources, Tensor targets, Tensor by_target, std::optional<Tensor>, int64_t num_sources, \
      int64_t num_targets
#define BARACUDA_EDGES sources, targets, by_target, num_sources, num_targets

namespace baracuda {

inline void require_graph_size(const char* op, const char* name, int64_t count) {
  if (count < 0) fail(op, name, " must not be negative, got ", count);
  if (count > kMaxGraphSize) {
    fail_unsupported(op, name, " must be at most ", kMaxGraphSize, ", got ", count);
  }
}

inline void require_edge_pairs(const char* op, const Operand& sources, const Operand& targets) {
  if (sources.numel != targets.numel) {
    fail(op, "sources and targets must have the same length, got ", sources.numel, " and ",
         targets.numel);
  }
  require_graph_size(op, "the number of edges", sources.numel);
}

class GraphCall : public Call {
 public:
  GraphCall(const char* op, const Tensor& first, const Tensor& source_ids, const Tensor& target_ids,
            const Tensor& by_target, int64_t num_sources, int64_t num_targets)
      : Call(op, first),
        sources(contiguous(id_list("sources", source_ids))),
        targets(contiguous(id_list("targets", target_ids))),
        size{num_sources, num_targets, sources.numel},
        flat_(contiguous(id_list("the graph's grouping", by_target))) {
    require_edge_pairs(op, sources, targets);
    require_graph_size(op, "num_sources", num_sources);
    require_graph_size(op, "num_targets", num_targets);
    require_shape(flat_, {Adjacency::size(size.edges, num_targets)});
  }

  const Operand sources, targets;
  const GraphSize size;

  Adjacency adjacency() const { return {flat_.indices(), size}; }

  // A tensor with a row for each of the graph's `count` sources, targets or edges.
  Operand table(const char* name, const Tensor& tensor, int64_t count, const char* kind,
                DTypes allowed = DTypes::kFloats) const {
    Operand x = operand(name, tensor, allowed);
    if (x.rank == 0 || x.sizes[0] != count) {
      fail(op, name, " must have a row for each of the graph's ", count, " ", kind, ", got shape ",
           to_string(x.shape()));
    }
    return x;
  }

  // The rows of `x` with packed columns. They last as long as the call.
  Rows rows(const Operand& x) {
    const std::optional<Matrix> view = x.matrix(0, x.read());
    if (view && view->has_packed_rows()) return {view->data, view->row_stride * size_of(x.dtype)};
    return {keep(copy_of(x)).read(), x.elements_after(0) * size_of(x.dtype)};
  }

  // The same, and on the GPU with each head as whole aligned vectors. Rows that are read in slabs
  // also start at a cache line.
  Rows vector_rows(const Operand& x, const GraphProblem& p, bool in_slabs = false) {
    const Rows plain = rows(x);
    if constexpr (kHasCuda) {
      const int size = size_of(x.dtype), alignment = in_slabs ? GraphTuning::kCacheLine : 16;
      const int64_t width = padded_width(p), count = x.sizes[0];
      if (stream.target.cuda && (width != p.width || !plain.is_aligned_to(alignment))) {
        const int64_t row_bytes = round_up(p.heads * width * size, alignment);
        void* padded = keep(allocate({count, row_bytes}, DType::kUInt8)).write();
        gpu::pad_heads(stream, plain, size, count, p.heads, p.width, width, padded, row_bytes);
        return {padded, row_bytes};
      }
    }
    return plain;
  }

  const Operand& keep(Operand copy) { return copies_.emplace_back(std::move(copy)); }

  Operand converted(const Operand& x, DType dtype) const {
    if (x.dtype == dtype) return x;
    Operand out = allocate(x.shape(), dtype);
    copy(out, x);
    return out;
  }

 private:
  const Operand flat_;
  std::vector<Operand> copies_;
};

}  // namespace baracuda
