// One kernel for every formula. A lane owns a vector of one item's columns, and takes its edges a
// few at a time. Their rows arrive in shared memory by asynchronous copies, and each instruction
// then works on a running value in registers. No step depends on another target, so neither do the
// bits.
#include "formula/cuda/memory.cuh"
#include "graph/cuda/merge.cuh"

namespace baracuda::gpu {
namespace {

static_assert(2 * kEdges == kBatch);

// A minimum is held as the maximum of the negated values.
template <class A>
struct Reducer {
  using Total = double;
  Reduce reduce;

  __device__ A start(uint32_t) const { return is_extreme(reduce) ? -INFINITY : 0; }
  __device__ Total merge(Total total, A item) const {
    return is_extreme(reduce) ? math::maximum<Total>(total, item) : total + item;
  }
  __device__ A finish(A state, uint32_t edges) const {
    if (edges == 0) return 0;
    return reduce == Reduce::kMean  ? average(state, edges)
           : reduce == Reduce::kMin ? -state
                                    : state;
  }
};

// How many columns a lane writes. The first lane of a run has the run's sum.
__device__ __forceinline__ int written_columns(const Output& output, const RowLayout& row,
                                               uint32_t lane, int count) {
  return output.sums_runs ? (lane & (row.run_lanes.value - 1)) == 0 : count;
}

// The rows of a pass's results at the target, side by side, for merge_long_targets().
template <class A>
struct TargetRows : PartialRows<Vector<A, kVectorWidth<A>>> {
  static constexpr int kWidth = kVectorWidth<A>;
  using States = Vector<A, kWidth>;

  TargetRows(const Pass<A>& pass, const GraphSize& size, void* partials)
      : PartialRows<States>(size, 0, partials), row(pass.row) {
    for (int o = 0, count = 0; o < pass.output_count; ++o) {
      if (pass.outputs[o].table.place != Place::kTarget) continue;
      outputs[count++] = pass.outputs[o];
      this->vectors += row.lanes;
    }
  }

  __device__ Reducer<A> folder(uint32_t vector) const {
    return {outputs[vector / row.lanes].table.reduce};
  }

  __device__ void finish(uint32_t target, uint32_t edges, uint32_t vector,
                         const States& states) const {
    const Output& output = outputs[vector / row.lanes];
    const uint32_t lane = vector % row.lanes;
    const auto [first, count] = row.columns<kWidth>(lane, 0);
    write(output, row, row.address(output.table, lane, 0, first), target, edges,
          written_columns(output, row, lane, count), states);
  }

  __device__ __forceinline__ static void write(const Output& output, const RowLayout& row,
                                               char* first, uint32_t target, uint32_t edges,
                                               int count, const States& states) {
    const Reducer<A> reducer{output.table.reduce};
    A values[1][kWidth];
    unrolled<kWidth>([&](int i) { values[0][i] = reducer.finish(states[i], edges); });
    write_rows<A>(output, row, first, {target}, 1, count, values);
  }

  RowLayout row;
  Output outputs[kMaxResults];
};

template <class A>
class Interpreter {
  static constexpr int kWidth = kVectorWidth<A>;
  using States = Vector<A, kWidth>;

 public:
  struct Fetched {
    uint32_t source, edge;
  };

  __device__ Interpreter(const Adjacency& graph, const Pass<A>& pass,
                         const PartialRows<States>& partials, uint32_t lane)
      : graph_(graph),
        pass_(pass),
        partials_(partials),
        memory_(pass.units),
        lane_(pass.halved ? lane % kEdges : lane) {
    locate(0);
  }

  __device__ __forceinline__ Fetched fetch(uint32_t place) const {
    return {graph_.sources[place], graph_.edges[place]};
  }

  __device__ __forceinline__ void start(const Fetched&, const Item&) const {
    for_target_outputs([&](const Output& output, int) {
      const A neutral = Reducer<A>{output.table.reduce}.start(0);
      memory_.at(output.state_at) = States::of([&](int) { return neutral; });
    });
  }

  __device__ __forceinline__ void consume(Fetched fetched, const Item& item, int done) {
    // Bounded only now, since that waits for the fetch.
    fetched.source = min(fetched.source, graph_.source_count - 1);
    fetched.edge = min(fetched.edge, graph_.edge_count - 1);
    if (pass_.variant & 1) {
#pragma unroll 1
      for (int i = pass_.sources_end; i < pass_.edges_end; ++i) {
        prefetch(memory_.address(i) + fetched.edge * pass_.inputs[i].table.row_stride);
      }
    }
    const bool has_second = !pass_.halved && __any_sync(kWholeWarp, done + kEdges < item.count);
#pragma unroll 1
    for (int half = 0; half <= has_second; ++half) {
      const int first = pass_.halved ? threadIdx.x & kEdges : half * kEdges;
#pragma unroll 1
      for (uint32_t loop = 0; loop < pass_.row.loops; ++loop) {
        const bool loops = pass_.row.loops > 1;
        if (loops) locate(loop);
        stage_edges(0, pass_.sources_end, fetched.source, first);
        stage_edges(pass_.sources_end, pass_.edges_end, fetched.edge, first);
        if (loops || done + half == 0) stage(pass_.edges_end, pass_.input_count, {item.target});
        __pipeline_commit();
        __pipeline_wait_prior(0);
        run({fetched.edge, first, item.count - done - first, loop});
      }
    }
  }

  __device__ __forceinline__ void finish(const Item& item) const {
    uint32_t vector = lane_;
    for_target_outputs([&](const Output& output, int o) {
      const States states = joined(output);
      if (!is_spare() && !(pass_.halved && threadIdx.x & kEdges)) {
        if (item.kind == Item::kWhole) {
          TargetRows<A>::write(output, pass_.row, output_address(o), item.target, item.count,
                               written_columns(output, pass_.row, lane_, count_), states);
        } else if (item.kind != Item::kAbsent) {
          partials_.partial(item.target, item.begin, item.kind == Item::kFirst, vector) = states;
        }
      }
      vector += pass_.row.lanes;
    });
  }

 private:
  // The edges that a lane works on: `count` of its batch's, from `first` on.
  struct Turn {
    uint32_t fetched_edge;
    int first, count;
    uint32_t loop;
  };

  // Past the row's end: it repeats the first lane's work, and writes nothing.
  __device__ bool is_spare() const { return lane_ >= pass_.row.lanes; }

  __device__ char*& output_address(int o) const { return memory_.address(pass_.input_count + o); }

  template <class Body>
  __device__ __forceinline__ void for_target_outputs(const Body& body) const {
#pragma unroll 1
    for (int o = 0; o < pass_.output_count; ++o) {
      if (pass_.outputs[o].table.place == Place::kTarget) body(pass_.outputs[o], o);
    }
  }

  __device__ __forceinline__ void locate(uint32_t loop) {
    const RowLayout& row = pass_.row;
    const uint32_t lane = is_spare() ? 0 : lane_;
    const RowLayout::Columns columns = row.columns<kWidth>(lane, loop);
    count_ = columns.count;
#pragma unroll 1
    for (int i = 0; i < pass_.input_count; ++i) {
      memory_.address(i) = row.address(pass_.inputs[i].table, lane, loop, columns.first);
    }
    if (loop > 0) return;
#pragma unroll 1
    for (int o = 0; o < pass_.output_count; ++o) {
      output_address(o) = row.address(pass_.outputs[o].table, lane, 0, columns.first);
    }
  }

  template <int kRows>
  __device__ __forceinline__ void stage(int begin, int end, const uint32_t (&rows)[kRows]) const {
#pragma unroll 1
    for (int i = begin; i < end; ++i) {
      memory_.stage(pass_.inputs[i], memory_.address(i), rows, count_, pass_.row.spread);
    }
  }

  __device__ __forceinline__ void stage_edges(int begin, int end, uint32_t fetched,
                                              int first) const {
    if (begin == end) return;
    uint32_t rows[kEdges];
    unrolled<kEdges>([&](int e) { rows[e] = of_edge(fetched, first + e); });
    stage(begin, end, rows);
  }

  __device__ __forceinline__ void run(const Turn& turn) const {
    Values<A> running;
    assign<A>(running, [](int, int) { return 0; });
#pragma unroll 1
    for (int o = 0, i = 0; o < pass_.output_count; ++o) {
      const Output& output = pass_.outputs[o];
#pragma unroll 1
      for (; i < output.instructions_end; ++i) execute(pass_.instructions[i], running);
      if (output.sums_runs || pass_.row.loops > 1) {
        collect_sums(output, o, turn, running);
      } else {
        collect(output, o, turn, running);
      }
    }
  }

  template <int kArity>
  __device__ __forceinline__ static void apply(const Instruction& instruction, Values<A>& a,
                                               const Values<A>& b, const Values<A>& c) {
    switch_step<A>(instruction.step, [&](auto arity, auto function) {
      if constexpr (decltype(arity)::value != kArity) {
        __builtin_unreachable();
      } else if (kArity > 1 && instruction.exchanged) {
        assign<A>(a, [&](int e, int i) { return function(b[e][i], a[e][i], c[e][i]); });
      } else {
        assign<A>(a, [&](int e, int i) { return function(a[e][i], b[e][i], c[e][i]); });
      }
    });
  }

  __device__ __forceinline__ void execute(const Instruction& instruction, Values<A>& a) const {
    const Location* arguments = instruction.arguments;
    const A* numbers = pass_.numbers;
    if (arguments[0].form != Form::kRunning) memory_.read(arguments[0], numbers, a);
    if (instruction.kind == Instruction::kMul) {
      memory_.visit(arguments[1], numbers, [&](int e, int i, A b) { a[e][i] *= b; });
    } else if (instruction.kind == Instruction::kAdd) {
      memory_.visit(arguments[1], numbers, [&](int e, int i, A b) { a[e][i] += b; });
    } else if (instruction.kind == Instruction::kUnary) {
      apply<1>(instruction, a, a, a);
    } else {
      Values<A> b;
      memory_.read(arguments[1], numbers, b);
      if (instruction.kind == Instruction::kBinary) {
        apply<2>(instruction, a, b, b);
      } else {
        Values<A> c;
        memory_.read(arguments[2], numbers, c);
        apply<3>(instruction, a, b, c);
      }
    }
    if (instruction.kept_at) memory_.keep(instruction.kept_at, a);
  }

  __device__ __forceinline__ A sum_over_run(A value) const {
#pragma unroll 1
    for (uint32_t distance = 1; distance < pass_.row.run_lanes.value; distance *= 2) {
      value += __shfl_xor_sync(kWholeWarp, value, distance);
    }
    return value;
  }

  // Adds up the dims that a result lacks, and collects it after the last loop.
  __device__ __forceinline__ void collect_sums(const Output& output, int o, const Turn& turn,
                                               const Values<A>& running) const {
    Values<A> sums;
    assign<A>(sums, [&](int e, int i) { return i < count_ ? running[e][i] : 0; });
    const auto add_kept = [&](int unit) {
      assign<A>(sums, [&](int e, int i) { return sums[e][i] + memory_.at(unit, e)[i]; });
    };
    constexpr uint32_t kLoops = FormulaTuning::kLoopsInSum;
    const bool is_last = turn.loop + 1 == pass_.row.loops;
    if (turn.loop % kLoops != 0) add_kept(output.loop_sums_at);
    if (!is_last && (turn.loop + 1) % kLoops != 0) return memory_.keep(output.loop_sums_at, sums);
    if (turn.loop >= kLoops) add_kept(output.loop_sums_at + kEdges);
    if (!is_last) return memory_.keep(output.loop_sums_at + kEdges, sums);
    if (output.sums_runs) {
      unrolled<kEdges>(
          [&](int e) { unrolled<kWidth - 1>([&](int i) { sums[e][0] += sums[e][i + 1]; }); });
      // A target's lanes wait for the end of the item.
      const uint32_t lanes = output.table.place == Place::kEdge ? pass_.row.run_lanes.value : 1;
#pragma unroll 1
      for (uint32_t distance = 1; distance < lanes; distance *= 2) {
        unrolled<kEdges>(
            [&](int e) { sums[e][0] += __shfl_xor_sync(kWholeWarp, sums[e][0], distance); });
      }
    }
    collect(output, o, turn, sums);
  }

  __device__ __forceinline__ void collect(const Output& output, int o, const Turn& turn,
                                          const Values<A>& values) const {
    if (output.table.place == Place::kEdge) {
      uint32_t rows[kEdges];
      unrolled<kEdges>([&](int e) { rows[e] = of_edge(turn.fetched_edge, turn.first + e); });
      const int count = is_spare() ? 0 : written_columns(output, pass_.row, lane_, count_);
      return write_rows<A>(output, pass_.row, output_address(o), rows, turn.count, count, values);
    }
    const auto fold = [&](const auto& combine) {
      const States before = memory_.at(output.state_at);
      memory_.at(output.state_at) = States::of([&](int i) {
        A state = before[i];
        unrolled<kEdges>([&](int e) {
          if (e < turn.count) state = combine(state, values[e][i]);
        });
        return state;
      });
    };
    if (!is_extreme(output.table.reduce)) return fold([](A a, A b) { return a + b; });
    if (output.table.reduce == Reduce::kMax)
      return fold([](A a, A b) { return math::maximum(a, b); });
    fold([](A a, A b) { return math::maximum(a, -b); });
  }

  // An item's states, with those of the lanes that shared its edges or its run.
  __device__ __forceinline__ States joined(const Output& output) const {
    A states[kWidth];
    const States own = memory_.at(output.state_at);
    unrolled<kWidth>([&](int i) { states[i] = own[i]; });
    if (output.sums_runs) states[0] = sum_over_run(states[0]);
    if (pass_.halved) {
      unrolled<kWidth>([&](int i) {
        const A other = __shfl_xor_sync(kWholeWarp, states[i], kEdges);
        states[i] =
            is_extreme(output.table.reduce) ? math::maximum(states[i], other) : states[i] + other;
      });
    }
    return States::of([&](int i) { return states[i]; });
  }

  const Adjacency& graph_;
  const Pass<A>& pass_;
  const PartialRows<States>& partials_;
  const LaneMemory<A> memory_;
  const uint32_t lane_;
  int count_;  // of the lane's columns in this loop
};

// A warp for each row.
__device__ __forceinline__ void clear_skipped_edges(const Adjacency& graph, const Table& table) {
  const int64_t warps = int64_t{gridDim.x} * (blockDim.x / 32);
#pragma unroll 1
  for (int64_t place = graph.offsets[graph.target_count] + global_thread() / 32;
       place < graph.edge_count; place += warps) {
    auto* row = reinterpret_cast<uint16_t*>(table.data + graph.edge_at(place) * table.row_stride);
#pragma unroll 1
    for (int64_t i = threadIdx.x % 32; i < table.row_stride / 2; i += 32) row[i] = 0;
  }
}

template <class A, int kBlocks>
__global__ __launch_bounds__(GraphTuning::kFewThreads, kBlocks) void interpret(
    const __grid_constant__ Adjacency graph, const __grid_constant__ Pass<A> pass,
    const __grid_constant__ PartialRows<Vector<A, kVectorWidth<A>>> partials, Walk walk) {
  await_earlier_kernels();
  Interpreter<A> task(graph, pass, partials, row_lane(walk));
  walk_items(graph, walk, task);
#pragma unroll 1
  for (int o = 0; o < pass.output_count; ++o) {
    const Table& table = pass.outputs[o].table;
    if (table.place == Place::kEdge) clear_skipped_edges(graph, table);
  }
}

template <class A>
void run_pass(const Stream& stream, const FormulaProblem& p, uint32_t results, void* partials) {
  Pass<A> pass;
  PassBuilder<A>(p, results, pass);
  pass.variant = knob("F_VARIANT", 0);
  const TargetRows<A> rows(pass, p.size, partials);
  const Walk walk = walk_of(pass, p.size, stream.target);
  auto kernel = interpret < A, sizeof(A) == 4 ? 6 : 5 > ;
  if constexpr (sizeof(A) == 4) {
    const int blocks = knob("F_BLOCKS", 6);
    kernel = blocks == 6 ? interpret<A, 6> : interpret<A, 8>;
  }
  launch(stream, kernel, walk.blocks, walk.threads, walk.threads / 32 * pass.units * kUnitBytes,
         p.graph, pass, rows, walk);
  merge_long_targets(stream, p.graph, rows);
}

}  // namespace

size_t evaluation_bytes(const FormulaProblem& p) {
  int64_t most = 0;
  for_each_pass(p, [&](uint32_t results) {
    int64_t count = 0;
    for (int r = 0; r < p.result_count(); ++r) {
      count += (results >> r & 1) && p.results[r].place == Place::kTarget;
    }
    most = std::max(most, count * row_layout(p, results).lanes);
  });
  return partial_rows(p.size) * most * 16;
}

void evaluate(const Stream& stream, const FormulaProblem& p, void* workspace) {
  const auto run = p.precision == DType::kFloat64 ? run_pass<double> : run_pass<float>;
  for_each_pass(p, [&](uint32_t results) { run(stream, p, results, workspace); });
}

}  // namespace baracuda::gpu
