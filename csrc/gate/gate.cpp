// The gate: sends calls of PyTorch's operators to the kernels of libbaracuda, without the GIL.
//
// It is a library of its own, on PyTorch's full C++ API, since the stable ABI cannot pass a call
// on. So it serves one build of PyTorch only. The handlers are headers, because each further source
// file would parse PyTorch's headers again. Here are their table, and what Python calls.
#define AT_PER_OPERATOR_HEADERS

#include <ATen/ops/_index_put_impl.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/sum.h>

#include <deque>

#include "columns.h"
#include "gathers.h"
#include "kernel.h"
#include "nodes.h"
#include "quantile.h"
#include "scatters.h"

namespace baracuda::gate {
namespace {

class Doors : public std::deque<Door> {
 public:
  Doors() {
    using namespace at::_ops;
    add<index_select, handlers::index_select>();
    add<gather, handlers::gather>();
    add<index_Tensor, handlers::index>();

    add_sums<index_add, index_add_, index_add_out, handlers::index_add>();
    add_sums<index_reduce, index_reduce_, index_reduce_out, handlers::index_reduce>();
    add_sums<scatter_add, scatter_add_, scatter_add_out, handlers::scatter_add>();
    add_sums<scatter_reduce, scatter__reduce, scatter_reduce_out, handlers::scatter>();
    add_sums<scatter_reduce_two, scatter_reduce__two, scatter_reduce_two_out,
             handlers::scatter_reduce>();
    // Every index_put ends here, as does the backward of x[ids].
    add<_index_put_impl_, handlers::index_put>().sums = true;
    add<put_, handlers::put>().sums = true;
    add<embedding_dense_backward, handlers::embedding_backward>().sums = true;
    add<sum_dim_IntList, handlers::column_sums>();

    add<sort_stable, handlers::sort>();  // Every sort and argsort ends here.
    add<topk, handlers::topk>();
    add<kthvalue, handlers::kthvalue>();
    add<median, handlers::median_of_all<false>>();
    add<median_dim, handlers::median<false>>();
    add<nanmedian, handlers::median_of_all<true>>();
    add<nanmedian_dim, handlers::median<true>>();
    add_composite<quantile, handlers::quantiles, at::compositeimplicitautograd::quantile>();
    add_composite<quantile_scalar, handlers::quantile, at::compositeimplicitautograd::quantile>();
  }

 private:
  template <class Op, class OpKernel>
  Door& add_kernel() {
    Door& door = emplace_back();
    door.name = std::string(Op::name) + (*Op::overload_name ? "." : "") + Op::overload_name;
    door.kernel = [] { return torch::CppFunction(TORCH_FN(OpKernel::call)); };
    OpKernel::door = &door;
    return door;
  }

  template <class Op, auto handler>
  Door& add() {
    return add_kernel<Op, Kernel<Op, handler>>();
  }

  template <class Fresh, class InPlace, class Into, auto handler>
  void add_sums() {
    add<Fresh, handlers::Variants<handler>::fresh>().sums = true;
    add<InPlace, handlers::Variants<handler>::in_place>().sums = true;
    add<Into, handlers::Variants<handler>::into>().sums = true;
  }

  template <class Op, auto handler, typename Op::schema* composite>
  void add_composite() {
    add_kernel<Op, CompositeKernel<Op, handler, composite>>().is_composite = true;
  }
};

// Neither is ever destroyed, since threads may outlive the process's static objects.
Doors& doors = *new Doors;
torch::Library& aten =
    *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, "baracuda_gate", 0);

}  // namespace

// Python calls these one at a time.
#pragma GCC visibility push(default)
extern "C" {

// These two lists end with null.
const char* gate_kind(int kind) { return kind < kKindCount ? kKindNames[kind] : nullptr; }
const char* gate_operator(int door) {
  return door < std::ssize(doors) ? doors[door].name.c_str() : nullptr;
}

bool gate_sums(int door) { return doors[door].sums; }
bool gate_is_composite(int door) { return doors[door].is_composite; }

void gate_define_nodes() { nodes::define(); }

void gate_set_deterministic(bool on) { deterministic = on; }

// `ways` holds three numbers for each. Returns whether there was room for them all.
bool gate_set_thresholds(int kind, bool cuda, const double* ways, int count) {
  if (count > Thresholds::kMaxWays) return false;
  Thresholds& table = thresholds[kind][cuda];
  for (int i = 0; i < count; ++i, ways += 3) {
    auto& least = table.ways[i];
    least.elements = ways[0], least.shortest_row = ways[1], least.longest_row = ways[2];
  }
  table.count = count;
  return true;
}

// Routes an operator's calls on these devices only, and installs its kernel if that is the first
// time.
void gate_open(int number, bool cpu, bool cuda) {
  Door& door = doors[number];
  const auto install = [&](DispatchKey key) {
    if (door.installed_at.has(key)) return;
    aten.impl(door.name.c_str(), torch::dispatch(key, door.kernel()));
    door.installed_at = door.installed_at.add(key);
  };
  if (cpu) install(door.is_composite ? DispatchKey::AutogradCPU : DispatchKey::BackendSelect);
  if (cuda) install(door.is_composite ? DispatchKey::AutogradCUDA : DispatchKey::BackendSelect);
  door.open_to = cpu * Door::kCpu | cuda * Door::kCuda;
}

// The calls since the last time, as lines of operator, reason and count, with tabs between them.
const char* gate_take_counts() {
  static std::string lines;
  lines.clear();
  for (Door& door : doors) {
    for (int reason = 0; reason < kReasonCount; ++reason) {
      if (const int64_t calls = door.calls[reason].exchange(0))
        lines += door.name + '\t' + kReasonTexts[reason] + '\t' + std::to_string(calls) + '\n';
    }
  }
  return lines.c_str();
}
}
#pragma GCC visibility pop

}  // namespace baracuda::gate
