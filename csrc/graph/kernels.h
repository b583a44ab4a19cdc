// Launchers of the graph family. A row is `heads` runs of `width` columns.
#pragma once

#include "common/dtype.h"
#include "common/ids.h"
#include "common/target.h"
#include "graph/adjacency.h"

namespace baracuda {

// Rows with packed columns. On the GPU each head is padded with zeros to whole aligned vectors.
struct Rows {
  const void* data = nullptr;
  int64_t row_bytes = 0;

  template <class T>
  BARACUDA_INLINE const T* row(int64_t index) const {
    return reinterpret_cast<const T*>(static_cast<const char*>(data) + index * row_bytes);
  }
  bool is_aligned_to(int bytes) const { return is_aligned(data, bytes) && row_bytes % bytes == 0; }
};

struct GraphProblem {
  GraphSize size;
  int64_t heads, width;
  DType dtype;
  bool widens = false;  // 16-bit rows give a float32 result

  int64_t columns() const { return heads * width; }
};

// What a target makes of the rows `x` of its edges' sources.
enum class Fold {
  kSum,             // the sum of weight * x
  kExtremeValue,    // the largest or smallest weight * x
  kExtremeAndEdge,  // the same, and the edge that carried it
  kGated,           // the sum of weight * gate(x + own row): the gradient of GATv2's score
  kWinners,         // the sum of x where `winners` name the edge: the gradient of an extremum
};

constexpr bool is_extreme(Fold fold) {
  return fold == Fold::kExtremeAndEdge || fold == Fold::kExtremeValue;
}

enum class Weighting { kNone, kHead, kColumn };

struct AggregateProblem : GraphProblem {
  Fold fold = Fold::kSum;
  Weighting weighting = Weighting::kNone;
  DType weight_dtype = DType::kFloat32;  // for kHead; kColumn has the rows' dtype
};

struct AggregateArgs {
  Adjacency graph;
  Rows x = {}, weights = {};
  Rows own = {};      // kGated: a row for each target
  Rows winners = {};  // kWinners: the low 32 bits of an edge for each element of x
  void* out = nullptr;
  MutableIndices out_winners = {};  // kExtremeAndEdge
  bool mean = false, smallest = false;
  double slope = 0;
};

// What an edge sums over the columns of a head, from its source's row a and its target's row b.
enum class Term {
  kProduct,  // a * b
  kLeaky,    // leaky_relu(a + b) * factor
};

struct DotArgs {
  Adjacency graph;
  Indices sources, targets;  // in the caller's order
  Term term = Term::kProduct;
  Rows a = {}, b = {};
  Rows factors = {};  // one row for all edges
  void* out = nullptr;
  double slope = 0;
};

struct EdgeArgs {
  Ids sources, targets;
  MutableIndices out_sources, out_targets;

  BARACUDA_INLINE void copy(int64_t edge, const GraphSize& size) const {
    const int64_t source = sources.resolve(sources[edge], size.sources);
    const int64_t target = targets.resolve(targets[edge], size.targets);
    const bool skipped = (source | target) < 0;
    out_sources.set(edge, skipped ? -1 : source);
    out_targets.set(edge, skipped ? -1 : target);
  }
};

namespace cpu {
void copy_edges(const GraphSize& size, const EdgeArgs& args);
// Writes the parts that follow from the grouping and the offsets.
void complete_adjacency(const GraphSize& size, Indices sources, const MutableAdjacency& out);
void aggregate(const AggregateProblem& problem, const AggregateArgs& args);
void edge_dot(const GraphProblem& problem, const DotArgs& args);
}  // namespace cpu

namespace gpu {
void copy_edges(const Stream& stream, const GraphSize& size, const EdgeArgs& args);
void complete_adjacency(const Stream& stream, const GraphSize& size, Indices sources,
                        const MutableAdjacency& out);
// Copies `count` rows to `out_row_bytes` apart, and pads each head to `padded_width` columns.
void pad_heads(const Stream& stream, Rows rows, int element_size, int64_t count, int64_t heads,
               int64_t width, int64_t padded_width, void* out, int64_t out_row_bytes);
void sum_messages(const Stream& stream, const AggregateProblem& problem, const AggregateArgs& args,
                  void* workspace);
void pick_messages(const Stream& stream, const AggregateProblem& problem, const AggregateArgs& args,
                   void* workspace);
// Head weights as accumulators, by place.
void stage_weights(const Stream& stream, const AggregateProblem& problem, const AggregateArgs& args,
                   void* staged);
void dot_grouped(const Stream& stream, const GraphProblem& problem, const DotArgs& args,
                 void* workspace);
void dot_narrow(const Stream& stream, const GraphProblem& problem, const DotArgs& args);
// Takes rows without padding.
void dot_direct(const Stream& stream, const GraphProblem& problem, const DotArgs& args);
}  // namespace gpu

}  // namespace baracuda
