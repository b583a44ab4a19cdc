// Turns a formula into passes over the edges: how lanes lie over a row, where a warp keeps each
// value, and the instructions that it follows.
#pragma once

#include <utility>

#include "common/vector.cuh"
#include "formula/kernels.h"
#include "formula/tuning.h"
#include "graph/plan.h"

namespace baracuda::gpu {

constexpr int kEdges = FormulaTuning::kEdges;

// A warp's shared memory is counted in units, of 16 bytes for each lane.
constexpr int kUnitBytes = 32 * 16;

// The first units are cut into slots of 8 bytes for each lane: its facts, the rows of the edge that
// it fetched, and then its address in each table.
constexpr int kFetchedRows = 1, kFirstAddress = 2;

// How a value of a lane's edges and columns is held.
enum class Form : uint8_t {
  kVectors,   // a unit for each edge
  kNumber,    // in the pass
  kVector,    // one unit for all the edges
  kElements,  // each element beside those of the other lanes, so that copies meet no bank twice
  kScalars,   // one element for all of an edge's columns in a run
  kFloat16,   // packed, as in the table
  kBFloat16,
  kAbsent,
};
constexpr int kForms = static_cast<int>(Form::kAbsent);

struct Location {
  Form form = Form::kAbsent;
  uint8_t at = 0;  // a unit, or a number's position
};

// What an instruction does to the running value, which a lane has in registers. A step of one
// argument is its own code.
enum Code {
  // These have a code for each form of their argument.
  kLoad = kStepCount,
  kAdd = kLoad + kForms,
  kSub = kAdd + kForms,
  kMul = kSub + kForms,
  kBinary = kMul + kForms,  // any other step of two arguments
  kKeep = kBinary + kForms,
  kSumDims,  // skips the next instruction, except in the last loop
  kMaxEdges,
  kMinEdges,
  kWriteEdges,
  kSumEdges,
};

// One word, which the kernel takes apart with few operations.
class Instruction {
 public:
  Instruction() = default;
  Instruction(uint32_t code, uint32_t at, uint32_t which, bool exchanged)
      : word_(code | at * kUnitBytes | exchanged << 20 | which << 24) {}

  void mark_last() { word_ |= 1 << 21; }

  __device__ uint32_t code() const { return word_ % kUnitBytes; }
  __device__ uint32_t at() const { return late() / kUnitBytes & 0xff; }
  // The running value is the step's second argument.
  __device__ bool is_exchanged() const { return word_ >> 20 & 1; }
  __device__ bool is_last() const { return late() >> 21 & 1; }
  // A step or an output.
  __device__ uint32_t which() const { return late() >> 24; }

 private:
  // Keeps the compiler from taking every word apart ahead of the switch, for every case.
  __device__ uint32_t late() const {
    uint32_t word = word_;
    asm volatile("" : "+r"(word));
    return word;
  }

  uint32_t word_;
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

  __device__ uint32_t lane_in_run(uint32_t lane) const { return run_lanes.take_digit(lane); }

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
  uint8_t state_at;  // a target's sum or extremum so far
};

// One launch. Its first inputs are gathered, and the others the same for all of a target's edges.
template <class A>
struct Pass {
  static constexpr int kWidth = kVectorWidth<A>;
  // A step takes three at most: to keep the running value, to load another, and its own. The
  // kernel reads one past the last.
  static constexpr int kMaxInstructions = 3 * kMaxValues + 4 * kMaxResults + 1;

  RowLayout row;
  // If a row takes half of a batch's lanes or fewer, each half takes half of its edges.
  bool halved;
  int source_count = 0, gathered_count = 0, input_count = 0, output_count = 0, units = 0,
      first_instruction;
  int first_load = 0;  // the unit of the vectors that the running value starts from, if any
  Input inputs[kMaxOperands];
  Output outputs[kMaxResults];
  // The numbers come first. A kernel's parameters have no room for two such arrays.
  union {
    A numbers[kMaxValues];
    Instruction instructions[kMaxInstructions];
  };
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
    int tables = __builtin_popcount(results);
    for (int i = 0; i < program_.operand_count(); ++i) tables += reads_[i] > 0;
    take_units(ceil_div(kFirstAddress + tables, 2));
    add_numbers();
    add_inputs(Place::kSource);
    pass.source_count = pass.input_count;
    add_inputs(Place::kEdge);
    pass.gathered_count = pass.input_count;
    add_inputs(Place::kTarget);
    add_inputs(Place::kShared);
    for (int v = 0; v < static_cast<int>(program_.values.size()); ++v) {
      if (reads_[v] > 0 && program_.values[v].arity > 0) add_step(v);
      for (int r = 0; r < p.result_count(); ++r) {
        if ((results >> r & 1) && program_.results[r].value == v) add_output(p.results[r], v);
      }
    }
    pass.instructions[length_ - 1].mark_last();
  }

 private:
  static constexpr int kWidth = kVectorWidth<A>, kNone = -1;

  // A result counts as a read of its value.
  void count_reads(uint32_t results) {
    for (int r = 0; r < p_.result_count(); ++r) {
      reads_[program_.results[r].value] += results >> r & 1;
    }
    for (int v = program_.values.size() - 1; v >= 0; --v) {
      const Program::Value& value = program_.values[v];
      for (int i = 0; reads_[v] > 0 && i < value.arity; ++i) ++reads_[value.arguments[i]];
    }
  }

  uint8_t take_units(int count) { return (pass_.units += count) - count; }

  void add(uint32_t code, Location at = {}, uint32_t which = 0, bool exchanged = false) {
    pass_.instructions[length_++] = {code, at.at, which, exchanged};
  }

  void add_numbers() {
    uint8_t count = 0;
    for (size_t v = 0; v < program_.values.size(); ++v) {
      if (reads_[v] == 0 || !program_.is_number(v)) continue;
      pass_.numbers[count] = program_.values[v].number;
      locations_[v] = {Form::kNumber, count++};
    }
    length_ = pass_.first_instruction = count * sizeof(A) / sizeof(Instruction);
  }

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
      const auto hold = [&](Form form, int units) { locations_[i] = {form, take_units(units)}; };
      const bool vectors = is_read_by_vectors(table), plain = table.dtype == p_.precision;
      if (place == Place::kTarget || place == Place::kShared) {
        hold(Form::kVector, 1);
      } else if (vectors && plain) {
        hold(Form::kVectors, kEdges);
      } else if (vectors && p_.precision == DType::kFloat32) {
        const bool is_brain = table.dtype == DType::kBFloat16;
        hold(is_brain ? Form::kBFloat16 : Form::kFloat16, kEdges / 2);
      } else if (table.strides[0] == 0 || p_.sizes[0] == 1) {
        hold(Form::kScalars, kEdges / kWidth);
      } else {
        hold(Form::kElements, kEdges);
      }
      pass_.inputs[pass_.input_count++] = {table, locations_[i], vectors && plain};
    }
  }

  // Where a value is, for one of its reads. After the last its units serve another.
  Location read(int v) {
    if (--reads_[v] == 0 && locations_[v].form == Form::kVectors) {
      free_[free_count_++] = locations_[v].at;
    }
    return locations_[v];
  }

  // Makes `v` the running value, for an instruction that may overwrite it.
  void start_from(int v, bool overwrites) {
    const bool is_lost = running_ != kNone && (running_ != v || overwrites);
    if (is_lost && reads_[running_] > (running_ == v) &&
        locations_[running_].form == Form::kAbsent) {
      const uint8_t unit = free_count_ > 0 ? free_[--free_count_] : take_units(kEdges);
      add(kKeep, locations_[running_] = {Form::kVectors, unit});
    }
    const Location from = read(v);
    if (length_ == pass_.first_instruction && from.form == Form::kVectors) {
      pass_.first_load = from.at;
    } else if (running_ != v) {
      add(kLoad + static_cast<int>(from.form), from);
    }
    running_ = overwrites ? kNone : v;
  }

  void add_step(int v) {
    auto [arity, step, arguments, number] = program_.values[v];
    // The argument that is not the running value is cheapest as the second, and as a number.
    const bool exchanged = arity > 1 && !has_setting(step) && arguments[0] != running_ &&
                           (arguments[1] == running_ || program_.is_number(arguments[0]));
    if (exchanged) std::swap(arguments[0], arguments[1]);
    start_from(arguments[0], true);
    running_ = v;
    if (arity == 1) return add(static_cast<int>(step));
    const Location second = read(arguments[1]);
    const int form = static_cast<int>(second.form);
    if (has_setting(step)) return add(static_cast<int>(step), second);
    if (step == Step::add) return add(kAdd + form, second);
    if (step == Step::mul) return add(kMul + form, second);
    if (step == Step::sub && !exchanged) return add(kSub + form, second);
    add(kBinary + form, second, static_cast<int>(step), exchanged);
  }

  void add_output(const Table& table, int v) {
    const uint32_t loops = pass_.row.loops, which = pass_.output_count++;
    const bool sums_runs = table.strides[0] == 0, by_edge = table.place == Place::kEdge;
    const Location state{Form::kVector, take_units(!by_edge)};
    pass_.outputs[which] = {table, sums_runs, state.at};
    start_from(v, sums_runs || loops > 1);
    if (sums_runs || loops > 1) {
      const int levels = (loops > 1) + (loops > FormulaTuning::kLoopsInSum);
      add(kSumDims, {Form::kVectors, take_units(levels * kEdges)}, which);
    }
    const Code fold = table.reduce == Reduce::kMax   ? kMaxEdges
                      : table.reduce == Reduce::kMin ? kMinEdges
                                                     : kSumEdges;
    add(by_edge ? kWriteEdges : fold, state, which);
  }

  const FormulaProblem& p_;
  const Program& program_;
  Pass<A>& pass_;
  int reads_[kMaxValues] = {};  // that are still to come
  Location locations_[kMaxValues];
  uint8_t free_[kMaxValues];
  int free_count_ = 0, length_ = 0, running_ = kNone;
};

// The sources' tables are read in slabs as aggregate's one table is. Whole rows of edges stream
// best as they are.
template <class A>
Walk walk_of(const Pass<A>& pass, const GraphSize& size, Target target) {
  const RowLayout& row = pass.row;
  bool in_slabs = row.lanes % GraphTuning::kBatch == 0 && row.has_vectors && row.loops == 1;
  int64_t source_bytes = 0, least_team = 1;
  for (int i = 0; i < pass.gathered_count; ++i) {
    const Table& table = pass.inputs[i].table;
    if (table.strides[0] == 0) continue;
    source_bytes += size_of(table.dtype) * pass.kWidth;
    in_slabs = in_slabs && table.place == Place::kSource;
  }
  for (int o = 0; o < pass.output_count; ++o) {
    const Output& output = pass.outputs[o];
    if (output.sums_runs) least_team = row.run_lanes.value;
    in_slabs = in_slabs && (output.sums_runs || output.table.place != Place::kEdge);
  }
  int64_t slab = row.lanes;
  if (in_slabs && source_bytes > 0) {
    target.l2_bytes = target.l2_bytes * 16 / source_bytes;
    const GraphProblem table{size, 1, row.lanes * int64_t{4}, DType::kFloat32};
    slab = std::max(slab_vectors(table, GraphTuning::kSumSlabShare, target), least_team);
    // With four items to a warp, their lengths differ by more than L2 repays.
    if (slab < 2 * GraphTuning::kBatch) slab = row.lanes;
  }
  const int team = std::max<int>(team_lanes(slab), least_team);
  // A block holds its shared memory until its longest item ends.
  int threads = GraphTuning::kFewThreads;
  while (threads > 32 && threads / 32 * pass.units * kUnitBytes > 16 << 10) threads /= 2;
  return {size, {team, 1, ceil_div(row.lanes, team), ceil_div(slab, team)}, target, threads};
}

}  // namespace baracuda::gpu
