// One kernel for every formula. A lane owns a vector of one item's columns, and takes its edges a
// few at a time. Their rows arrive in shared memory by asynchronous copies, and each instruction
// then works on a running value in registers. No step depends on another target, so neither do the
// bits.
#include "formula/cuda/memory.cuh"
#include "graph/cuda/merge.cuh"

namespace baracuda::gpu {
namespace {

static_assert(2 * kEdges == kBatch);

// Launch bounds that leave a thread 64 registers, and 96. With fewer, spills inside the loops miss
// L1, of which the shared memory leaves little. With many more, ptxas stops decoding the
// instructions in uniform registers (BRXU in the disassembly), which costs about a tenth.
template <class A>
constexpr int kBlocks = sizeof(A) == 4 ? 8 : 5;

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
  return output.sums_runs ? count > 0 && (lane & (row.run_lanes.value - 1)) == 0 : count;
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
    A values[1][kWidth];
    const auto finish_as = [&](Reduce reduce) {
      unrolled<kWidth>([&](int i) { values[0][i] = Reducer<A>{reduce}.finish(states[i], edges); });
    };
    // The usual case is spared the tests for each column, and the mean's reciprocal.
    output.table.reduce == Reduce::kSum ? finish_as(Reduce::kSum) : finish_as(output.table.reduce);
    write_rows<A>(output, row, first, {target}, 1, count, values);
  }

  RowLayout row;
  Output outputs[kMaxResults];
};

// A step that reads only the running value, and perhaps a setting, is a case of the main switch.
#define BARACUDA_UNARY_CASE(name, arity, value)                                       \
  case static_cast<int>(Step::name):                                                  \
    if constexpr (arity == 1 || has_setting(Step::name)) {                            \
      const A setting = arity == 1 ? 0 : numbers[now.at()];                           \
      assign(a, [&](int e, int i) { return compute<Step::name>(a[e][i], setting); }); \
      continue;                                                                       \
    }                                                                                 \
    return;

#define BARACUDA_BINARY_CASE(name, arity, value)                                               \
  case Step::name:                                                                             \
    if constexpr (arity == 2 && !has_setting(Step::name)) return apply<Step::name>(now, a, b); \
    break;

// A case for each form, from `first` on, that calls `use(e, i, value)` on the argument.
#define BARACUDA_FORM_CASE(first, form, use, then)              \
  case first + static_cast<int>(Form::form):                    \
    memory_.template visit<Form::form>(now.at(), numbers, use); \
    then;
#define BARACUDA_FORM_CASES(first, ...)             \
  BARACUDA_FORM_CASE(first, kVectors, __VA_ARGS__)  \
  BARACUDA_FORM_CASE(first, kNumber, __VA_ARGS__)   \
  BARACUDA_FORM_CASE(first, kVector, __VA_ARGS__)   \
  BARACUDA_FORM_CASE(first, kElements, __VA_ARGS__) \
  BARACUDA_FORM_CASE(first, kScalars, __VA_ARGS__)  \
  BARACUDA_FORM_CASE(first, kFloat16, __VA_ARGS__)  \
  BARACUDA_FORM_CASE(first, kBFloat16, __VA_ARGS__)

template <class A>
class Interpreter {
  static constexpr int kWidth = kVectorWidth<A>;
  using States = Vector<A, kWidth>;
  using Values = A[kEdges][kWidth];

 public:
  struct Fetched {
    uint32_t source, edge;
  };

  __device__ Interpreter(const Adjacency& graph, const Pass<A>& pass,
                         const PartialRows<States>& partials, const Walk& walk)
      : graph_(graph), pass_(pass), partials_(partials), memory_(pass.units) {
    const uint32_t lane = row_lane(walk) & (pass_.halved ? kEdges - 1 : ~0u);
    const int in_team = lane & ((1 << walk.team_shift) - 1);
    memory_.facts() = {lane, min(static_cast<int>(pass.row.lane_in_run(lane)), in_team)};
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

  __device__ __forceinline__ void consume(const Fetched& fetched, const Item& item, int done) {
    __syncwarp();
    // Bounded only now, since that waits for the fetch.
    memory_.fetched_row(false) = min(fetched.source, graph_.source_count - 1);
    memory_.fetched_row(true) = min(fetched.edge, graph_.edge_count - 1);
    __syncwarp();
    const int count = item.count - done;
    const int turns = !pass_.halved && __any_sync(kWholeWarp, count > kEdges) ? 2 : 1;
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      const int first = pass_.halved ? threadIdx.x & kEdges : turn * kEdges;
      const uint32_t* rows = memory_.fetched_rows(first);
      const bool loops = pass_.row.loops > 1;
      uint32_t loop = 0;
#pragma unroll 1
      do {
        if (loops) locate(loop);
        copy_gathered(rows);
        if (loops || done + turn == 0) copy_for_target(item.target);
        __pipeline_commit();
        __pipeline_wait_prior(0);
        __syncwarp();
        run(rows, count - first, loop);
      } while (++loop < pass_.row.loops);
    }
  }

  __device__ __forceinline__ void finish(const Item& item) const {
    const uint32_t lane = memory_.facts().lane;
    uint32_t vector = lane;
    for_target_outputs([&](const Output& output, int o) {
      const States states = joined(output);
      if (lane < pass_.row.lanes && !(pass_.halved && threadIdx.x & kEdges)) {
        if (item.kind == Item::kWhole) {
          TargetRows<A>::write(output, pass_.row, output_address(o), item.target, item.count,
                               written_columns(output, pass_.row, lane, count_), states);
        } else if (item.kind != Item::kAbsent) {
          partials_.partial(item.target, item.begin, item.kind == Item::kFirst, vector) = states;
        }
      }
      vector += pass_.row.lanes;
    });
  }

 private:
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
    // A lane past the row's end has no columns, and its values are junk.
    const bool is_spare = memory_.facts().lane >= row.lanes;
    const uint32_t lane = is_spare ? 0 : memory_.facts().lane;
    const RowLayout::Columns columns = row.columns<kWidth>(lane, loop);
    count_ = is_spare ? 0 : columns.count;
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

  // Follows the instructions for kEdges edges, of which `count` exist.
  __device__ __forceinline__ void run(const uint32_t* fetched, int count, uint32_t loop) const {
    const A* numbers = pass_.numbers;
    Values a;
    const auto load = [&](int e, int i, A b) { a[e][i] = b; };
    const auto add = [&](int e, int i, A b) { a[e][i] += b; };
    const auto sub = [&](int e, int i, A b) { a[e][i] -= b; };
    const auto mul = [&](int e, int i, A b) { a[e][i] *= b; };
    if (pass_.first_load) {
      memory_.template visit<Form::kVectors>(pass_.first_load, numbers, load);
    } else {  // Left unset, it would take its registers all through the kernel.
      assign(a, [](int, int) { return 0; });
    }
    // Each instruction is read while the one before it runs.
    const Instruction* position = pass_.instructions + pass_.first_instruction;
    Instruction next = *position;
#pragma unroll 1
    while (true) {
      const Instruction now = next;
      next = *++position;
      Values b;
      const auto take = [&](int e, int i, A value) { b[e][i] = value; };
      switch (now.code()) {
        BARACUDA_STEPS(BARACUDA_UNARY_CASE)
        BARACUDA_FORM_CASES(kLoad, load, continue)
        BARACUDA_FORM_CASES(kAdd, add, continue)
        BARACUDA_FORM_CASES(kSub, sub, continue)
        BARACUDA_FORM_CASES(kMul, mul, continue)
        BARACUDA_FORM_CASES(kBinary, take, break)
        case kKeep:
          memory_.keep(now.at(), a);
          continue;
        case kSumDims:
          sum_dims(pass_.outputs[now.which()], now.at(), loop, a);
          if (loop + 1 == pass_.row.loops) continue;
          if (next.is_last()) return;
          next = *++position;
          continue;
        default:  // kSumEdges, which the test of the code's range thus reaches without a jump
          fold(now.at(), count, a, [](A state, A value) { return state + value; });
          if (now.is_last()) return;
          continue;
        case kMaxEdges:
          fold(now.at(), count, a, [](A state, A value) { return math::maximum(state, value); });
          if (now.is_last()) return;
          continue;
        case kMinEdges:
          fold(now.at(), count, a, [](A state, A value) { return math::maximum(state, -value); });
          if (now.is_last()) return;
          continue;
        case kWriteEdges:
          write_edges(now.which(), fetched, count, a);
          if (now.is_last()) return;
          continue;
      }
      apply_binary(now, a, b);
    }
  }

  __device__ __forceinline__ static void read_rows(const uint32_t* fetched, bool at_edge,
                                                   uint32_t (&rows)[kEdges]) {
    const auto all = vector_at<kEdges>(fetched + at_edge * 32);
    unrolled<kEdges>([&](int e) { rows[e] = all[e]; });
  }

  __device__ __forceinline__ void write_edges(int o, const uint32_t* fetched, int count,
                                              const Values& values) const {
    const Output& output = pass_.outputs[o];
    uint32_t rows[kEdges];
    read_rows(fetched, true, rows);
    write_rows<A>(output, pass_.row, output_address(o), rows, count,
                  written_columns(output, pass_.row, memory_.facts().lane, count_), values);
  }

  __device__ __forceinline__ void copy_gathered(const uint32_t* fetched) const {
#pragma unroll 1
    for (int i = 0; i < pass_.gathered_count; ++i) {
      const auto& [table, location, by_vectors] = pass_.inputs[i];
      uint32_t stride = table.row_stride;
      asm volatile("" : "+r"(stride));  // or it is read after the branch, and waited for
      const bool at_edge = i >= pass_.source_count;
      const auto [form, unit] = location;
      const char* first = memory_.address(i);
      uint32_t rows[kEdges];
      read_rows(fetched, at_edge, rows);
      if (form == Form::kVectors && at_edge) {
        memory_.template copy_vectors<uint4, true>(stride, first, rows, count_, unit);
      } else if (form == Form::kVectors) {
        memory_.template copy_vectors<uint4>(stride, first, rows, count_, unit);
      } else if (form == Form::kScalars) {
        __syncwarp();
        const int count = memory_.facts().lanes_after_leader == 0 ? count_ : 0;
        memory_.template copy_elements<1>(table, first, rows, count, 0,
                                          &memory_.template at<A>(unit), 32);
      } else if (form == Form::kElements) {
        memory_.template copy_elements<kWidth>(table, first, rows, count_, pass_.row.spread,
                                               &memory_.template at<A>(unit), 32);
      } else {
        memory_.template copy_vectors<uint2>(stride, first, rows, count_, unit);
      }
    }
  }

  __device__ __forceinline__ void copy_for_target(uint32_t target) const {
#pragma unroll 1
    for (int i = pass_.gathered_count; i < pass_.input_count; ++i) {
      const auto& [table, location, by_vectors] = pass_.inputs[i];
      const int unit = location.at;
      const char* first = memory_.address(i);
      if (!by_vectors) {
        A* to = reinterpret_cast<A*>(&memory_.at(unit));
        const bool waits = table.strides[0] == 0;  // all of a run's lanes ask for one address
        memory_.template copy_elements<kWidth>(table, first, {target}, count_, pass_.row.spread, to,
                                               1, waits);
      } else {
        memory_.template copy_vectors<uint4>(table.row_stride, first, {target}, count_, unit);
      }
    }
  }

  template <Step kStep>
  __device__ __forceinline__ static void apply(Instruction now, Values& a, const Values& b) {
    if (now.is_exchanged()) {
      assign(a, [&](int e, int i) { return compute<kStep>(b[e][i], a[e][i]); });
    } else {
      assign(a, [&](int e, int i) { return compute<kStep>(a[e][i], b[e][i]); });
    }
  }

  __device__ __forceinline__ static void apply_binary(Instruction now, Values& a, const Values& b) {
    switch (static_cast<Step>(now.which())) { BARACUDA_STEPS(BARACUDA_BINARY_CASE) }
  }

  __device__ __forceinline__ A sum_over_run(A value) const {
#pragma unroll 1
    for (uint32_t distance = 1; distance < pass_.row.run_lanes.value; distance *= 2) {
      value += __shfl_xor_sync(kWholeWarp, value, distance);
    }
    return value;
  }

  // Adds up the dims that a result lacks. The sums are complete in the last loop, and until then
  // wait at `unit`.
  __device__ __forceinline__ void sum_dims(const Output& output, int unit, uint32_t loop,
                                           Values& sums) const {
    assign(sums, [&](int e, int i) { return i < count_ ? sums[e][i] : 0; });
    if (pass_.row.loops > 1) {
      constexpr uint32_t kLoops = FormulaTuning::kLoopsInSum;
      const bool is_last = loop + 1 == pass_.row.loops,
                 ends_inner = is_last || (loop + 1) % kLoops == 0;
      const auto add = [&](int e, int i, A kept) { sums[e][i] += kept; };
      if (loop % kLoops != 0) memory_.template visit<Form::kVectors>(unit, nullptr, add);
      if (ends_inner && loop >= kLoops)
        memory_.template visit<Form::kVectors>(unit + kEdges, nullptr, add);
      if (!is_last) return memory_.keep(unit + ends_inner * kEdges, sums);
    }
    if (!output.sums_runs) return;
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

  template <class Combine>
  __device__ __forceinline__ void fold(int unit, int count, const Values& values,
                                       const Combine& combine) const {
    const States before = memory_.at(unit);
    memory_.at(unit) = States::of([&](int i) {
      A state = before[i];
      unrolled<kEdges>([&](int e) {
        if (e < count) state = combine(state, values[e][i]);
      });
      return state;
    });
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

template <class A>
__global__ __launch_bounds__(GraphTuning::kFewThreads, kBlocks<A>) void interpret(
    const __grid_constant__ Adjacency graph, const __grid_constant__ Pass<A> pass,
    const __grid_constant__ PartialRows<Vector<A, kVectorWidth<A>>> partials, Walk walk) {
  await_earlier_kernels();
  Interpreter<A> task(graph, pass, partials, walk);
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
  const TargetRows<A> rows(pass, p.size, partials);
  const Walk walk = walk_of(pass, p.size, stream.target);
  launch(stream, interpret<A>, walk.blocks, walk.threads,
         walk.threads / 32 * pass.units * kUnitBytes, p.graph, pass, rows, walk);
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
