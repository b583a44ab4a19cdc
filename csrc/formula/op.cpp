// The operators that evaluate a formula on a graph's edges, one for each number of results.
#include <array>

#include "fill/kernels.h"
#include "formula/columns.h"
#include "formula/kernels.h"
#include "graph/graph_call.h"

namespace baracuda {
namespace {

constexpr const char* kOp = "propagate";
constexpr const char* kOperandNames[kMaxOperands] = {
    "operand 0", "operand 1", "operand 2", "operand 3", "operand 4",  "operand 5",
    "operand 6", "operand 7", "operand 8", "operand 9", "operand 10", "operand 11"};

// The kernels count a row's columns in 31 bits.
constexpr int64_t kMaxColumns = INT32_MAX - 1024;

using Slot = std::optional<Tensor>;
using Slots = std::array<Slot, kMaxOperands>;

// An operand or a result. Its dims are counted from the row's last, as they broadcast.
struct Placed {
  Operand x;
  Place place;

  int64_t row_rank() const { return x.rank - (place != Place::kShared); }
  int64_t size(int64_t dim) const { return dim < row_rank() ? x.sizes[x.rank - 1 - dim] : 1; }
  int64_t stride(int64_t dim) const { return size(dim) == 1 ? 0 : x.strides[x.rank - 1 - dim]; }
};

int64_t row_count(const GraphSize& size, Place place) {
  return place == Place::kSource   ? size.sources
         : place == Place::kTarget ? size.targets
                                   : size.edges;
}

void add_operands(const GraphCall& call, const Program& program, const Slots& slots,
                  std::vector<Placed>& tables) {
  constexpr const char* kKinds[] = {"sources", "targets", "edges"};
  for (int i = 0; i < kMaxOperands; ++i) {
    const char* name = kOperandNames[i];
    if (slots[i].has_value() != (i < program.operand_count())) {
      fail(kOp, "the formula takes ", program.operand_count(), " operands, got ",
           slots[i] ? "a tensor" : "None", " for ", name);
    }
    if (!slots[i]) continue;
    const Place place = program.places[i];
    tables.push_back({place == Place::kShared
                          ? call.operand(name, *slots[i], DTypes::kFloats)
                          : call.table(name, *slots[i], row_count(call.size, place),
                                       kKinds[static_cast<int>(place)]),
                      place});
  }
}

// The shape that `row` and the operands' rows broadcast to.
Shape common_row(Shape row, const Program& program, const std::vector<Placed>& operands) {
  const auto extend = [&](size_t rank) {
    if (rank > row.size()) row.insert(row.begin(), rank - row.size(), 1);
  };
  for (const Placed& operand : operands) {
    extend(operand.row_rank());
    for (int64_t d = 0; d < operand.row_rank(); ++d) {
      int64_t& size = row.rbegin()[d];
      if (size == 1) size = operand.size(d);
      if (operand.size(d) != 1 && operand.size(d) != size) {
        fail(kOp, "the rows of ", operand.x.name, " must broadcast against size ", size, " in dim ",
             -1 - d, ", got shape ", to_string(operand.x.shape()));
      }
    }
  }
  for (const Program::Result& result : program.results) extend(result.dims.size());
  if (checked_elements(kOp, row) > kMaxColumns) {
    fail_unsupported(kOp, "a row must have at most ", kMaxColumns, " elements, got ",
                     to_string(row));
  }
  return row;
}

// `count` rows of a result, or its only one.
Shape result_shape(const Program::Result& result, const Shape& row, std::optional<int64_t> count) {
  Shape shape(result.is_whole ? row.begin() : row.end() - result.dims.size(), row.end());
  for (size_t d = 0; d < result.dims.size(); ++d) {
    if (result.dims.rbegin()[d] == '1') shape.rbegin()[d] = 1;
  }
  if (count) shape.insert(shape.begin(), *count);
  return shape;
}

// Joins neighbouring dims that the same tables have. That follows from shapes alone, so strides
// never change a sum's order; an operand whose strides do not join is copied.
void lay_out(const GraphCall& call, const Shape& row, std::vector<Placed>& tables,
             FormulaProblem& p) {
  int64_t innermost[kMaxRowDims] = {};
  uint32_t previous_owners = 0;
  for (size_t d = 0; d < row.size(); ++d) {
    if (row.rbegin()[d] == 1) continue;
    uint32_t owners = 0;
    for (const Placed& table : tables) owners = owners << 1 | (table.size(d) != 1);
    if (p.rank == 0 || owners != previous_owners) {
      if (p.rank == kMaxRowDims) {
        fail_unsupported(kOp, "a row must have at most ", kMaxRowDims,
                         " dims that broadcast differently, got ", to_string(row));
      }
      innermost[p.rank] = d;
      p.sizes[p.rank++] = 1;
    }
    for (Placed& table : tables) {
      if (table.stride(d) != table.stride(innermost[p.rank - 1]) * p.sizes[p.rank - 1]) {
        table.x = call.copy_of(table.x);
      }
    }
    p.sizes[p.rank - 1] *= row.rbegin()[d];
    previous_owners = owners;
  }
  const bool is_number = p.rank == 0;
  if (is_number) p.sizes[p.rank++] = 1;

  const size_t operands = p.program.operand_count();
  for (size_t i = 0; i < tables.size(); ++i) {
    const auto& [x, place] = tables[i];
    const int bytes = size_of(x.dtype);
    Table& table = i < operands ? p.operands[i] : p.results[i - operands];
    table.data = static_cast<char*>(i < operands ? const_cast<void*>(x.read()) : x.write());
    table.row_stride = place == Place::kShared ? 0 : x.strides[0] * bytes;
    for (int d = 0; d < p.rank; ++d) {
      table.strides[d] = is_number ? bytes : tables[i].stride(innermost[d]) * bytes;
    }
    table.dtype = x.dtype;
    table.place = place;
    if (i >= operands) table.reduce = p.program.results[i - operands].reduce;
  }
}

void launch_formula(const Call& call, const FormulaProblem& p) {
  if (!call.stream.target.cuda) return cpu::evaluate(p);
  if constexpr (kHasCuda) {
    gpu::evaluate(call.stream, p, call.allocate_workspace(gpu::evaluation_bytes(p)).data());
  }
}

std::vector<Operand> evaluate(const GraphCall& call, const Program& program, const Slots& slots,
                              const Shape& least_row) {
  std::vector<Placed> tables;
  tables.reserve(kMaxOperands + kMaxResults);
  add_operands(call, program, slots, tables);
  const Shape row = common_row(least_row, program, tables);
  const GraphSize& size = call.size;
  FormulaProblem p{program, call.adjacency(), size, program.precision};
  for (const Placed& operand : tables) p.precision = std::max(p.precision, operand.x.dtype);

  std::vector<Operand> outs;
  outs.reserve(kMaxResults);
  for (const Program::Result& result : program.results) {
    std::optional<int64_t> count;
    if (result.place != Place::kShared) count = row_count(size, result.place);
    outs.push_back(call.allocate(result_shape(result, row, count), result.dtype));
    p.precision = std::max(p.precision, result.dtype);
  }
  if (!size.edges || !size.sources || !size.targets || checked_elements(kOp, row) == 0) {
    for (const Operand& out : outs) {
      if (out.numel == 0) continue;
      launch_fill(call.stream, FillArgs::dense(out.write(), size_of(out.dtype), out.numel, 0));
    }
    return outs;
  }

  // A shared result is first summed for each target.
  for (size_t r = 0; r < outs.size(); ++r) {
    const Program::Result& result = program.results[r];
    if (result.place == Place::kShared) {
      const Shape shape = result_shape(result, row, size.targets);
      tables.push_back({call.allocate(shape, p.precision), Place::kTarget});
    } else {
      tables.push_back({outs[r], result.place});
    }
  }
  lay_out(call, row, tables, p);
  launch_formula(call, p);
  for (size_t r = 0; r < outs.size(); ++r) {
    if (program.results[r].place != Place::kShared) continue;
    sum_rows(call, tables[program.operand_count() + r].x, outs[r]);
  }
  return outs;
}

template <size_t>
using TensorAt = Tensor;

template <size_t... kResults>
std::conditional_t<sizeof...(kResults) == 1, Tensor, std::tuple<TensorAt<kResults>...>> formula(
    Slot x0, Slot x1, Slot x2, Slot x3, Slot x4, Slot x5, Slot x6, Slot x7, Slot x8, Slot x9,
    Slot x10, Slot x11, BARACUDA_EDGES_PARAMETERS, Shape row, std::string text) {
  const GraphCall call(kOp, sources, BARACUDA_EDGES);
  const Program& program = parse_program(kOp, text);
  if (program.results.size() != sizeof...(kResults)) {
    fail(kOp, "the formula must have ", sizeof...(kResults), " results, got ",
         program.results.size());
  }
  const Slots slots{x0, x1, x2, x3, x4, x5, x6, x7, x8, x9, x10, x11};
  const std::vector<Operand> outs = evaluate(call, program, slots, row);
  return {outs[kResults].tensor...};
}

void add_kernels(Library& m) {
  m.impl("_formula", TORCH_BOX(&formula<0>));
  m.impl("_formula2", TORCH_BOX((&formula<0, 1>)));
  m.impl("_formula3", TORCH_BOX((&formula<0, 1, 2>)));
  m.impl("_formula4", TORCH_BOX((&formula<0, 1, 2, 3>)));
}

}  // namespace

// Lists of tensors would be shorter, but autograd and the older vmap do not look into them.
#define ARGUMENTS                                                                         \
  "(Tensor? x0, Tensor? x1, Tensor? x2, Tensor? x3, Tensor? x4, Tensor? x5, Tensor? x6, " \
  "Tensor? x7, Tensor? x8, Tensor? x9, Tensor? x10, Tensor? x11, " BARACUDA_EDGES_SCHEMA  \
  ", SymInt[] row, str program)"

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def("_formula" ARGUMENTS " -> Tensor");
  m.def("_formula2" ARGUMENTS " -> (Tensor, Tensor)");
  m.def("_formula3" ARGUMENTS " -> (Tensor, Tensor, Tensor)");
  m.def("_formula4" ARGUMENTS " -> (Tensor, Tensor, Tensor, Tensor)");
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
