// Turns a formula into passes over the edges: how lanes lie over a row, where a warp keeps each
// value, and the instructions that it follows.
#pragma once

#include "common/vector.cuh"
#include "formula/kernels.h"
#include "formula/tuning.h"
#include "graph/plan.h"

namespace baracuda::gpu {

constexpr int kEdges = FormulaTuning::kEdges;

// A warp's shared memory is counted in units, of 16 bytes for each lane.
constexpr int kUnitBytes = 32 * 16;

// How a value of a lane's edges and columns is held.
enum class Form : uint8_t {
  kAbsent,
  kRunning,   // in registers, from the instruction before
  kNumber,    // in the pass
  kVectors,   // a unit for each edge
  kVector,    // one unit for all the edges
  kElements,  // each element beside those of the other lanes, so that copies meet no bank twice
  kScalars,   // the same, with one element for all of an edge's columns
  kFloat16,   // packed, as in the table
  kBFloat16,
};

struct alignas(2) Location {
  Form form = Form::kAbsent;
  uint8_t at = 0;  // a unit, or a number's position
};

// Makes the running value of its arguments, and perhaps keeps a copy as vectors.
struct alignas(4) Instruction {
  // A switch is a tree of branches, so the two commonest steps are told apart before it.
  enum Kind : uint8_t { kMul, kUnary, kBinary, kTernary, kAdd };

  Kind kind;
  Step step;
  uint8_t kept_at;        // never unit 0, which stands for none
  Location arguments[3];  // only the first may be the running value
  bool exchanged;         // the step takes the first two the other way round
};

struct Size : Divisor {
  Size(int64_t size = 1) : Divisor(size) {}

  // Takes the lowest digit off a number whose base is this size.
  __device__ __forceinline__ uint32_t take_digit(uint32_t& number) const {
    const uint32_t rest = divide(number), digit = number - rest * value;
    number = rest;
    return digit;
  }
};

// Lanes lie over the dims that a pass's results keep, and over a chunk of a run. Each loops over
// the dims that are summed, and over the chunks.
struct RowLayout {
  int rank;
  Size sizes[kMaxRowDims], run_lanes, chunks;
  uint32_t looped_dims, lanes = 1, loops = 1;
  // From one of a lane's columns to the next. If a run is no whole vectors, neighbouring lanes take
  // neighbouring columns.
  uint32_t spread;
  bool has_vectors;

  // A lane's first column within its run, and how many it has.
  struct Columns {
    uint32_t first;
    int count;
  };

  template <int kWidth>
  __device__ __forceinline__ Columns columns(uint32_t lane, uint32_t loop) const {
    const uint32_t first = chunks.take_digit(loop) * run_lanes.value * kWidth +
                           run_lanes.take_digit(lane) * (has_vectors ? kWidth : 1);
    int count = 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) count += first + i * spread < sizes[0].value;
    return {count ? first : 0, count};
  }

  // The address of the lane's first element in row 0 of a table.
  __device__ __forceinline__ char* address(const Table& table, uint32_t lane, uint32_t loop,
                                           uint32_t first_column) const {
    char* at = table.data + first_column * table.strides[0];
    if (rank == 1) return at;
    lane = run_lanes.divide(lane), loop = chunks.divide(loop);
#pragma unroll 1
    for (int d = 1; d < rank; ++d) {
      const bool looped = looped_dims >> d & 1;
      at += (looped ? sizes[d].take_digit(loop) : sizes[d].take_digit(lane)) * table.strides[d];
    }
    return at;
  }
};

struct Input {
  Table table;
  Location location;
  bool by_vectors;  // a lane's columns are one aligned vector, and rows are under 4 GiB apart
};

struct Output {
  Table table;
  bool sums_runs;
  uint8_t instructions_end;  // those before have made its value
  uint8_t state_at;          // a target's sum or extremum so far
  uint8_t loop_sums_at;
};

// One launch. Its inputs are by source, then by edge, then the same for all of a target's edges.
template <class A>
struct Pass {
  static constexpr int kWidth = kVectorWidth<A>;

  RowLayout row;
  // If a row takes half of a batch's lanes or fewer, each half takes kEdges of its edges.
  bool halved;
  int sources_end = 0, edges_end = 0, input_count = 0, output_count = 0, units = 0;
  int variant;
  Input inputs[kMaxOperands];
  Output outputs[kMaxResults];
  Instruction instructions[kMaxValues + kMaxResults];
  A numbers[kMaxValues];
};

// The dims that a lane loops over for a result. Bit 0 is for summed runs that outgrow a warp.
inline uint32_t looped_dims(const FormulaProblem& p, const Table& result) {
  uint32_t dims = result.strides[0] == 0 && p.sizes[0] * size_of(p.precision) > kUnitBytes;
  for (int d = 1; d < p.rank; ++d) dims |= (result.strides[d] == 0) << d;
  return dims;
}

// Calls `body(results)` for each pass, with a bit for each result that it makes.
template <class Body>
void for_each_pass(const FormulaProblem& p, const Body& body) {
  uint32_t done = 0;
  for (int first = 0; first < p.result_count(); ++first) {
    if (done >> first & 1) continue;
    uint32_t results = 0;
    for (int r = first; r < p.result_count(); ++r) {
      results |= (looped_dims(p, p.results[r]) == looped_dims(p, p.results[first])) << r;
    }
    body(results);
    done |= results;
  }
}

inline RowLayout row_layout(const FormulaProblem& p, uint32_t results) {
  const int width = 16 / size_of(p.precision);
  RowLayout row;
  row.rank = p.rank;
  int64_t run_lanes = ceil_div(p.sizes[0], width);
  for (int r = 0; r < p.result_count(); ++r) {
    if (!(results >> r & 1)) continue;
    row.looped_dims = looped_dims(p, p.results[r]);
    // Shuffles add up a power of two of lanes.
    if (p.results[r].strides[0] == 0) run_lanes = 1 << std::min(ceil_log2(run_lanes), 5);
  }
  row.lanes = run_lanes;
  row.loops = ceil_div(p.sizes[0], run_lanes * width);
  row.run_lanes = row.lanes;
  row.chunks = row.loops;
  row.has_vectors = p.sizes[0] % width == 0;
  row.spread = row.has_vectors ? 1 : run_lanes;
  for (int d = 0; d < p.rank; ++d) {
    row.sizes[d] = p.sizes[d];
    if (d > 0) (row.looped_dims >> d & 1 ? row.loops : row.lanes) *= p.sizes[d];
  }
  return row;
}

// Writes the pass that makes some of a problem's results.
template <class A>
class PassBuilder {
 public:
  PassBuilder(const FormulaProblem& p, uint32_t results, Pass<A>& pass)
      : p_(p), program_(p.program), pass_(pass) {
    pass.row = row_layout(p, results);
    pass.halved = pass.row.lanes <= GraphTuning::kBatch / 2;
    count_reads(results);
    // The first units hold each lane's address in each table.
    int tables = __builtin_popcount(results);
    for (int i = 0; i < program_.operand_count(); ++i) tables += reads_[i] > 0;
    take_units(ceil_div(tables, 2));
    add_inputs(Place::kSource);
    pass.sources_end = pass.input_count;
    add_inputs(Place::kEdge);
    pass.edges_end = pass.input_count;
    add_inputs(Place::kTarget);
    add_inputs(Place::kShared);
    add_instructions(results);
  }

 private:
  static constexpr int kWidth = kVectorWidth<A>;

  // A result counts as a read of its value.
  void count_reads(uint32_t results) {
    for (int r = 0; r < p_.result_count(); ++r)
      reads_[program_.results[r].value] += results >> r & 1;
    for (int v = program_.values.size() - 1; v >= 0; --v) {
      const Program::Value& value = program_.values[v];
      for (int i = 0; reads_[v] > 0 && i < value.arity; ++i) ++reads_[value.arguments[i]];
    }
  }

  uint8_t take_units(int count) { return (pass_.units += count) - count; }

  bool is_read_by_vectors(const Table& table) const {
    const int size = size_of(table.dtype), bytes = size * kWidth;
    bool aligned = is_aligned(table.data, bytes) && table.row_stride % bytes == 0;
    for (int d = 1; d < p_.rank; ++d) aligned = aligned && table.strides[d] % bytes == 0;
    return aligned && table.row_stride <= UINT32_MAX && pass_.row.has_vectors &&
           table.strides[0] == size;
  }

  void add_inputs(Place place) {
    for (int i = 0; i < program_.operand_count(); ++i) {
      const Table& table = p_.operands[i];
      if (table.place != place || reads_[i] == 0) continue;
      const bool vectors = is_read_by_vectors(table), plain = table.dtype == p_.precision;
      bool by_vectors = vectors && plain;
      if (place == Place::kTarget || place == Place::kShared) {
        locations_[i] = {Form::kVector, take_units(1)};
      } else if (by_vectors) {
        locations_[i] = {Form::kVectors, take_units(kEdges)};
      } else if (vectors && p_.precision == DType::kFloat32) {
        locations_[i] = {table.dtype == DType::kFloat16 ? Form::kFloat16 : Form::kBFloat16,
                         take_units(kEdges / 2)};
        by_vectors = true;
      } else if (table.strides[0] == 0 || p_.sizes[0] == 1) {
        locations_[i] = {Form::kScalars, take_units(kEdges / kWidth)};
      } else {
        locations_[i] = {Form::kElements, take_units(kEdges)};
      }
      pass_.inputs[pass_.input_count++] = {table, locations_[i], by_vectors};
    }
  }

  void add_instructions(uint32_t results) {
    const int count = program_.values.size();
    const auto is_step = [&](int v) { return reads_[v] > 0 && program_.values[v].arity > 0; };
    int numbers = 0;
    for (int v = 0; v < count; ++v) {
      if (reads_[v] == 0 || is_step(v)) continue;
      if (program_.is_number(v)) {
        pass_.numbers[numbers] = program_.values[v].number;
        locations_[v] = {Form::kNumber, static_cast<uint8_t>(numbers++)};
      }
      bool is_result = false;
      for (int r = 0; r < p_.result_count(); ++r) is_result |= makes(results, r, v);
      if (!is_result) continue;
      pass_.instructions[length_++] = {Instruction::kUnary, Step::detach, 0, {locations_[v]}};
      add_outputs(results, v);
    }
    for (int v = 0, running = -1; v < count; ++v) {
      if (!is_step(v)) continue;
      add_step(program_.values[v], running);
      add_outputs(results, running = v);
    }
  }

  bool makes(uint32_t results, int r, int v) const {
    return (results >> r & 1) && program_.results[r].value == v;
  }

  void add_step(Program::Value value, int running) {
    int* arguments = value.arguments;
    const bool exchanged = value.arity > 1 && arguments[0] != running && arguments[1] == running;
    if (exchanged) std::swap(arguments[0], arguments[1]);
    const bool continues = arguments[0] == running;
    if (running >= 0 && reads_[running] > continues) {
      const uint8_t unit = free_count_ > 0 ? free_[--free_count_] : take_units(kEdges);
      locations_[running] = {Form::kVectors, pass_.instructions[length_ - 1].kept_at = unit};
    }
    const auto kind = value.step == Step::mul   ? Instruction::kMul
                      : value.step == Step::add ? Instruction::kAdd
                                                : static_cast<Instruction::Kind>(value.arity);
    Instruction& instruction = pass_.instructions[length_++] = {kind, value.step, 0, {}, exchanged};
    for (int i = 0; i < value.arity; ++i) {
      const Location& location = locations_[arguments[i]];
      instruction.arguments[i] = i == 0 && continues ? Location{Form::kRunning} : location;
      if (--reads_[arguments[i]] == 0 && location.form == Form::kVectors) {
        free_[free_count_++] = location.at;
      }
    }
  }

  void add_outputs(uint32_t results, int v) {
    for (int r = 0; r < p_.result_count(); ++r) {
      if (!makes(results, r, v)) continue;
      --reads_[v];
      const Table& table = p_.results[r];
      const int loop_sums = (pass_.row.loops > 1) + (pass_.row.loops > FormulaTuning::kLoopsInSum);
      pass_.outputs[pass_.output_count++] = {table, table.strides[0] == 0, length_,
                                             take_units(table.place == Place::kTarget),
                                             take_units(loop_sums * kEdges)};
    }
  }

  const FormulaProblem& p_;
  const Program& program_;
  Pass<A>& pass_;
  int reads_[kMaxValues] = {};  // that are still to come
  Location locations_[kMaxValues];
  uint8_t free_[kMaxValues], free_count_ = 0, length_ = 0;
};

inline int knob(const char* name, int usual) {
  const char* text = getenv(name);
  return text ? atoi(text) : usual;
}

// The sources' tables are swept in slabs as aggregate's one table is. Whole rows of edges stream
// best as they are.
template <class A>
Walk walk_of(const Pass<A>& pass, const GraphSize& size, Target target) {
  const RowLayout& row = pass.row;
  bool sweeps = row.lanes % GraphTuning::kBatch == 0 && row.has_vectors && row.loops == 1;
  int64_t source_bytes = 0, least_team = 1;
  for (int i = 0; i < pass.edges_end; ++i) {
    const Table& table = pass.inputs[i].table;
    if (table.strides[0] == 0) continue;
    source_bytes += size_of(table.dtype) * pass.kWidth;
    sweeps = sweeps && table.place == Place::kSource;
  }
  for (int o = 0; o < pass.output_count; ++o) {
    const Output& output = pass.outputs[o];
    if (output.sums_runs) least_team = row.run_lanes.value;
    sweeps = sweeps && (output.sums_runs || output.table.place != Place::kEdge);
  }
  int64_t slab = row.lanes;
  if (sweeps && source_bytes > 0 && knob("F_SWEEP", 1)) {
    target.l2_bytes = target.l2_bytes * 16 / source_bytes;
    const GraphProblem table{size, 1, row.lanes * int64_t{4}, DType::kFloat32};
    slab = std::max(slab_vectors(table, GraphTuning::kSumSlabShare, target), least_team);
  }
  const int team = std::max<int>(team_lanes(slab), least_team);
  int threads = knob("F_THREADS", GraphTuning::kFewThreads);
  while (threads > 32 && threads / 32 * pass.units * kUnitBytes > 48 << 10) threads /= 2;
  return {size, {team, 1, ceil_div(row.lanes, team), ceil_div(slab, team)}, target, threads};
}

}  // namespace baracuda::gpu
