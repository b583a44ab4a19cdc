// Evaluates a formula a tile at a time: the rows of a few edges, or part of one long row. Each step
// is one loop over the tile. One thread takes all of a target, so threads never affect the bits.
#include "formula/kernels.h"
#include "formula/tuning.h"
#include "graph/cpu/rows.h"

namespace baracuda::cpu {
namespace {

constexpr int kTileElements = FormulaTuning::kTileElements;

template <class A>
void apply_step(Step step, int count, const A* x, const A* y, A* out) {
  vectorised([=] {
    switch_step<A>(step, [=](auto, auto function) {
      BARACUDA_INDEPENDENT
      for (int i = 0; i < count; ++i) out[i] = function(x[i], y[i]);
    });
  });
}

// Part of a tile's row that lies within one run.
struct Piece {
  int at, count;
  int64_t offset;  // from the start of the table's row, in bytes
};

// The columns that a tile covers, as they lie in a table.
class Pieces {
 public:
  Pieces(const FormulaProblem& p, const Table& table) : table_(table) {
    // Runs that follow each other in this table are one.
    int d = 1;
    for (run_ = p.sizes[0]; d < p.rank && table.strides[d] == run_ * table.strides[0]; ++d) {
      run_ *= p.sizes[d];
    }
    for (; d < p.rank; ++d) outer_.push_back({p.sizes[d], table.strides[d]});
    pieces_.reserve(std::min<int64_t>(p.columns(), kTileElements) / run_ + 2);
  }

  void cover(int64_t first, int count) {
    pieces_.clear();
    for (int at = 0; at < count; at += pieces_.back().count) {
      int64_t rest = (first + at) / run_;
      const int64_t within = (first + at) % run_;
      int64_t offset = within * table_.strides[0];
      for (const auto& [size, stride] : outer_) offset += rest % size * stride, rest /= size;
      pieces_.push_back(
          {at, static_cast<int>(std::min<int64_t>(run_ - within, count - at)), offset});
    }
  }

  const Piece* begin() const { return pieces_.data(); }
  const Piece* end() const { return begin() + pieces_.size(); }

 private:
  const Table& table_;
  int64_t run_;
  std::vector<std::pair<int64_t, int64_t>> outer_;
  std::vector<Piece> pieces_;
};

// The edges of a tile.
struct TileEdges {
  int count;
  int64_t first_place;
  uint32_t rows[4][kTileElements] = {};

  // The row that each edge has in a table at this place.
  uint32_t* rows_at(Place place) { return rows[static_cast<int>(place)]; }
  const uint32_t* rows_at(Place place) const { return rows[static_cast<int>(place)]; }
};

template <class T, class A>
void gather(const Table& table, const Pieces& pieces, const TileEdges& edges, int width, A* tile) {
  vectorised([=, &pieces, &edges] {
    const int64_t stride = table.strides[0] / sizeof(T);
    const uint32_t* rows = edges.rows_at(table.place);
    for (const Piece piece : pieces) {
      const auto each_edge = [&](const auto& copy) {
        for (int e = 0; e < edges.count; ++e) {
          const char* row = table.data + rows[e] * table.row_stride;
          copy(reinterpret_cast<const T*>(row + piece.offset), tile + e * width + piece.at);
        }
      };
      const auto with_stride = [&](auto step) {
        each_edge([&](const T* from, A* to) {
          BARACUDA_INDEPENDENT
          for (int i = 0; i < piece.count; ++i)
            to[i] = static_cast<A>(Accumulator<T>(from[i * step]));
        });
      };
      if (piece.count < FormulaTuning::kMinVectorColumns) {
        for (int i = 0; i < piece.count; ++i) {
          each_edge([=](const T* from, A* to) { to[i] = Accumulator<T>(from[i * stride]); });
        }
      } else if (stride == 1) {
        with_stride(std::integral_constant<int, 1>{});
      } else if (stride == 0) {
        with_stride(std::integral_constant<int, 0>{});
      } else {
        with_stride(stride);
      }
    }
  });
}

// Writes `rows` rows of `width` values, each to `address(row)`.
template <class A, class Address>
void store(DType dtype, const A* values, int rows, int64_t width, const Address& address) {
  switch_float(dtype, [&](auto zero) {
    using T = decltype(zero);
    vectorised([=] {
      for (int row = 0; row < rows; ++row) {
        T* out = reinterpret_cast<T*>(address(row));
        BARACUDA_INDEPENDENT
        for (int64_t i = 0; i < width; ++i) {
          out[i] = static_cast<T>(static_cast<Accumulator<T>>(values[row * width + i]));
        }
      }
    });
  });
}

template <class A>
void store(DType dtype, const A* values, int64_t width, char* out) {
  store(dtype, values, 1, width, [=](int) { return out; });
}

// Several sums side by side, so that the loop can use vectors.
template <class A>
BARACUDA_INLINE double sum_of(const A* values, int count) {
  constexpr int kLanes = 8;
  A lanes[kLanes] = {};
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for_each_column<kLanes>([&](int lane) { lanes[lane] += values[i + lane]; });
  }
  double sum = 0;
  for (; i < count; ++i) sum += values[i];
  if (count < kLanes) return sum;
  return sum + (((lanes[0] + lanes[4]) + (lanes[1] + lanes[5])) +
                ((lanes[2] + lanes[6]) + (lanes[3] + lanes[7])));
}

// Takes one result's values, tile after tile in the order of the places, and writes its rows.
template <class A>
class Collector {
 public:
  Collector(const FormulaProblem& p, const Table& table)
      : pieces(p, table),
        graph_(p.graph),
        table_(table),
        element_size_(size_of(table.dtype)),
        columns_(table.row_stride / element_size_),
        sums_dims_(columns_ != p.columns()),
        item_(table.place == Place::kTarget && !sums_dims_ ? columns_ : 0),
        total_(table.place == Place::kTarget || sums_dims_ ? columns_ : 0) {}

  Pieces pieces;

  // The tile has `width` columns from `first` on, and `ends_rows` if no more follow.
  void take(const TileEdges& edges, const A* tile, int64_t first, int width, bool ends_rows) {
    const bool by_edge = table_.place == Place::kEdge;
    const auto row_of = [&](int e) {
      return table_.data + edges.rows_at(table_.place)[e] * table_.row_stride;
    };
    if (by_edge && !sums_dims_) {
      return store(table_.dtype, tile, edges.count, width,
                   [&](int e) { return row_of(e) + first * element_size_; });
    }
    for (int e = 0; e < edges.count;) {
      // The edges from here on that belong to one item.
      const Places places =
          by_edge ? Places{0, 1} : graph_.places_of(edges.rows_at(Place::kTarget)[e]);
      const int64_t length = places.end - places.begin;
      const int64_t done = by_edge ? 0 : edges.first_place + e - places.begin;
      const int64_t item_end = std::min(round_up(done + 1, GraphTuning::kItemEdges), length);
      const int count = std::clamp<int64_t>(item_end - done, 1, edges.count - e);
      if (sums_dims_) {
        sum_dims(tile + e * width, count, width);
      } else {
        const bool starts =
            (is_extreme(table_.reduce) ? done : done % GraphTuning::kItemEdges) == 0;
        fold(tile + e * width, count, width, starts, item_.data() + first);
      }
      if (ends_rows && done + count >= item_end) end_item(item_end, length, row_of(e));
      e += count;
    }
  }

 private:
  void sum_dims(const A* rows, int count, int width) {
    vectorised([=, shift = ceil_log2(element_size_), whole_runs = table_.strides[0] == 0] {
      for (const A* row = rows; row < rows + count * width; row += width) {
        for (const Piece piece : pieces) {
          double* total = total_.data() + (piece.offset >> shift);
          if (whole_runs) {
            *total += sum_of(row + piece.at, piece.count);
          } else {
            for (int i = 0; i < piece.count; ++i) total[i] += row[piece.at + i];
          }
        }
      }
    });
  }

  void fold(const A* rows, int count, int width, bool starts, A* states) {
    vectorised([=, reduce = table_.reduce] {
      const auto fold_by = [&](A neutral, const auto& combine) {
        if (starts) std::fill_n(states, width, neutral);
        for (const A* row = rows; row < rows + count * width; row += width) {
          BARACUDA_INDEPENDENT
          for (int i = 0; i < width; ++i) states[i] = combine(states[i], row[i]);
        }
      };
      if (reduce == Reduce::kMax) {
        fold_by(-INFINITY, [](A a, A b) { return math::maximum(a, b); });
      } else if (reduce == Reduce::kMin) {
        fold_by(INFINITY, [](A a, A b) { return math::minimum(a, b); });
      } else {
        fold_by(0, [](A a, A b) { return a + b; });
      }
    });
  }

  // The first `done` of `length` edges have been taken.
  void end_item(int64_t done, int64_t length, char* out) {
    const bool in_total =
        sums_dims_ || (length > GraphTuning::kItemEdges && !is_extreme(table_.reduce));
    if (in_total) {
      for (size_t i = 0; i < item_.size(); ++i) total_[i] += item_[i];
    }
    if (done < length) return;
    if (!in_total) return write(item_, length, out);
    write(total_, length, out);
    std::fill(total_.begin(), total_.end(), 0);
  }

  template <class Value>
  void write(std::vector<Value>& values, int64_t length, char* out) const {
    if (table_.reduce == Reduce::kMean) {
      for (Value& value : values) value /= length;
    }
    store(table_.dtype, values.data(), columns_, out);
  }

  const Adjacency& graph_;
  const Table& table_;
  const int element_size_;
  const int64_t columns_;
  const bool sums_dims_;
  std::vector<A> item_;
  std::vector<double> total_;
};

// What one thread needs to evaluate tiles.
template <class A>
class Evaluator {
 public:
  explicit Evaluator(const FormulaProblem& p)
      : p_(p), columns_(p.columns()), values_(p.program.values.size() * kTileElements) {
    for (size_t v = 0; v < p.program.values.size(); ++v) {
      if (p.program.is_number(v)) std::fill_n(value(v), kTileElements, p.program.values[v].number);
    }
    for (int i = 0; i < p.program.operand_count(); ++i) operands_.emplace_back(p, p.operands[i]);
    for (int r = 0; r < p.result_count(); ++r) results_.emplace_back(p, p.results[r]);
    cover(0, std::min<int64_t>(columns_, kTileElements));
  }

  void take_targets(int64_t first, int64_t last) {
    const Adjacency& graph = p_.graph;
    const int capacity = std::max<int64_t>(kTileElements / columns_, 1);
    edges_.count = 0;
    for (int64_t target = first; target < last; ++target) {
      const auto [begin, end] = graph.places_of(target);
      if (begin == end) clear_rows(p_, Place::kTarget, target);
      for (int64_t place = begin; place < end; ++place) {
        if (edges_.count == 0) edges_.first_place = place;
        edges_.rows_at(Place::kSource)[edges_.count] = graph.source_at(place);
        edges_.rows_at(Place::kTarget)[edges_.count] = target;
        edges_.rows_at(Place::kEdge)[edges_.count] = graph.edge_at(place);
        if (columns_ >= FormulaTuning::kMinPrefetchedColumns)
          prefetch(place + GraphTuning::kCpuLookAhead);
        if (++edges_.count == capacity) take_edges();
      }
    }
    if (edges_.count > 0) take_edges();
  }

  static void clear_rows(const FormulaProblem& p, Place place, int64_t row) {
    for (int r = 0; r < p.result_count(); ++r) {
      const Table& table = p.results[r];
      if (table.place == place) memset(table.data + row * table.row_stride, 0, table.row_stride);
    }
  }

 private:
  A* value(int v) { return values_.data() + v * kTileElements; }

  void cover(int64_t first, int width) {
    for (Pieces& pieces : operands_) pieces.cover(first, width);
    for (Collector<A>& result : results_) result.pieces.cover(first, width);
  }

  void prefetch(int64_t place) const {
    if (place >= p_.graph.edge_count) return;
    for (int i = 0; i < p_.program.operand_count(); ++i) {
      const Table& table = p_.operands[i];
      if (table.place != Place::kSource && table.place != Place::kEdge) continue;
      const int64_t row =
          table.place == Place::kSource ? p_.graph.source_at(place) : p_.graph.edge_at(place);
      const int64_t span = table.strides[p_.rank - 1] * p_.sizes[p_.rank - 1];
      const int64_t bytes = std::clamp<int64_t>(span, 1, GraphTuning::kCpuPrefetchBytes);
      for (int64_t byte = 0; byte < bytes; byte += 64) {
        __builtin_prefetch(table.data + row * table.row_stride + byte);
      }
    }
  }

  void take_edges() {
    const Program& program = p_.program;
    for (int64_t first = 0; first < columns_; first += kTileElements) {
      const int width = std::min<int64_t>(columns_ - first, kTileElements);
      if (columns_ > kTileElements) cover(first, width);
      for (int i = 0; i < program.operand_count(); ++i) {
        switch_float(p_.operands[i].dtype, [&](auto zero) {
          gather<decltype(zero)>(p_.operands[i], operands_[i], edges_, width, value(i));
        });
      }
      for (size_t v = program.operand_count(); v < program.values.size(); ++v) {
        const auto& [arity, step, at, number] = program.values[v];
        if (arity == 0) continue;
        apply_step(step, edges_.count * width, value(at[0]), value(at[1]), value(v));
      }
      for (size_t r = 0; r < results_.size(); ++r) {
        const bool ends_rows = first + width == columns_;
        results_[r].take(edges_, value(program.results[r].value), first, width, ends_rows);
      }
    }
    edges_.count = 0;
  }

  const FormulaProblem& p_;
  const int64_t columns_;
  TileEdges edges_;
  std::vector<A> values_;
  std::vector<Pieces> operands_;
  std::vector<Collector<A>> results_;
};

template <class A>
void evaluate_as(const FormulaProblem& p) {
  const Adjacency& graph = p.graph;
  const int64_t work = p.size.edges + p.size.targets, cost = p.columns() * p.program.values.size();
  // Made here, since a task must not throw.
  const int64_t workers = std::min(ceil_div(work, ceil_div(kTaskElements, cost)), thread_count());
  std::vector<Evaluator<A>> evaluators;
  evaluators.reserve(workers);
  for (int64_t worker = 0; worker < workers; ++worker) evaluators.emplace_back(p);
  parallel_for(work, cost, workers, [&](int64_t begin, int64_t end, int64_t worker) {
    evaluators[worker].take_targets(target_after(graph, begin), target_after(graph, end));
  });
  for (int64_t place = graph.offsets[graph.target_count]; place < graph.edge_count; ++place) {
    Evaluator<A>::clear_rows(p, Place::kEdge, graph.edge_at(place));
  }
}

template <class T>
void sum_rows_as(const RowSum& sum) {
  constexpr int kBlock = 256;
  parallel_for(ceil_div(sum.columns, kBlock), sum.count * kBlock, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kBlock; first < end * kBlock; first += kBlock) {
      const int width = std::min<int64_t>(sum.columns - first, kBlock);
      double totals[kBlock] = {};
      for (int64_t row = 0; row < sum.count; ++row) {
        const T* values = static_cast<const T*>(sum.rows) + row * sum.columns + first;
        for (int i = 0; i < width; ++i) totals[i] += static_cast<Accumulator<T>>(values[i]);
      }
      char* out = static_cast<char*>(sum.out) + first * size_of(sum.out_dtype);
      store(sum.out_dtype, totals, width, out);
    }
  });
}

}  // namespace

void evaluate(const FormulaProblem& p) {
  (p.precision == DType::kFloat64 ? evaluate_as<double> : evaluate_as<float>)(p);
}

void sum_rows(const RowSum& sum) {
  switch_float(sum.dtype, [&](auto zero) { sum_rows_as<decltype(zero)>(sum); });
}

}  // namespace baracuda::cpu
