// radius_neighbors, nearest_neighbors and farthest_points.
#include "fill/kernels.h"
#include "neighbors/kernels.h"
#include "neighbors/operands.h"

// Calls a launcher of kernels.h on the call's device.
#define BARACUDA_ON_DEVICE(call, launcher, ...) \
  if (!call.stream.target.cuda) {               \
    cpu::launcher(__VA_ARGS__);                 \
  } else if constexpr (kHasCuda) {              \
    gpu::launcher(call.stream, __VA_ARGS__);    \
  }

namespace baracuda::neighbors {
namespace {

using OptionalSize = std::optional<int64_t>;

// Calls `body` with a `Job<T>` in a workspace of its own, where T suits the points.
template <template <class> class Job, class Body, class... Args>
auto with_job(const Call& call, const Points& points, const Body& body, const Args&... args) {
  const auto run = [&](auto zero) {
    using Typed = Job<decltype(zero)>;
    const Scratch scratch = call.allocate_workspace(bytes_for<Typed>(args...));
    Workspace workspace(scratch.data());
    Typed job(workspace, args...);
    return body(job);
  };
  return points.values.dtype == DType::kFloat64 ? run(double{}) : run(float{});
}

template <class T>
T* data_of(const Operand& x) {
  return static_cast<T*>(x.write());
}

void require_success(const char* op, const Status& status, double radius) {
  const uint32_t example = ~status.fault;
  switch (static_cast<Fault>(status.fault >> 32)) {
    case Fault::kSingularCell:
      fail(op,
           "the periodic vectors of a cell must be finite and independent, got a singular cell for "
           "example ",
           example);
    case Fault::kTooManyImages:
      fail(op, "r must reach at most 2^", kMaxImageBits, " periodic images, got r=", radius,
           ", which is too large for the heights of the cell of example ", example);
    case Fault::kFarPoint:
      fail(op, "points must lie within 2^", kMaxWrapBits,
           " cells of the origin, got a farther one in example ", example);
    case Fault::kNone:
      return;
  }
}

struct Limits {
  OptionalSize max_neighbors, capacity;
  bool allows_overflow = false, keeps_lowest_indices = false;
};

using RadiusResult = std::tuple<Tensor, Tensor, Tensor>;

RadiusResult search_radius(const Call& call, const Inputs& inputs, bool has_shifts,
                           const Limits& limits) {
  if (!(inputs.radius >= 0))
    fail(call.op, "r must be neither negative nor NaN, got ", inputs.radius);
  const Operand count = call.allocate({}, DType::kInt64);
  const auto run = [&](auto& search) -> RadiusResult {
    search.max_neighbors = limits.max_neighbors.value_or(INT64_MAX);
    search.keeps_lowest_indices = limits.keeps_lowest_indices;
    search.allows_overflow = limits.allows_overflow && limits.capacity;
    search.count = data_of<int64_t>(count);
    launch_fill(call.stream, FillArgs::dense(search.status, 1, search.cleared_bytes(), 0));
    BARACUDA_ON_DEVICE(call, build_clouds, search.clouds, search.status)
    BARACUDA_ON_DEVICE(call, count_edges, search)

    std::optional<Status> status;  // unless the device is to check it
    if (!call.stream.target.cuda) {
      status = *search.status;
    } else if constexpr (kHasCuda) {
      if (!limits.capacity) status = gpu::read_status(call.stream, search.status);
    }
    const int64_t capacity = limits.capacity ? *limits.capacity : status->edges;
    if (status) require_success(call.op, *status, inputs.radius);
    if (status && !search.allows_overflow) {
      if (status->edges > kMaxGraphSize) {
        fail(call.op, "r must give at most ", kMaxGraphSize, " edges, got r=", inputs.radius,
             ", which gives more");
      }
      if (status->edges > capacity) {
        fail(call.op, "capacity must hold all ", status->edges, " edges, got ", capacity);
      }
    }

    const Operand edges = call.allocate({2, capacity}, DType::kInt64);
    const Operand shifts = call.allocate({has_shifts ? capacity : 0, kAxes}, DType::kInt32);
    const EdgeList out{capacity, data_of<int64_t>(edges), data_of<int64_t>(edges) + capacity,
                       has_shifts ? data_of<int32_t>(shifts) : nullptr};
    if constexpr (kHasCuda) {
      if (!status) gpu::pad_edges(call.stream, search.status, out, search.allows_overflow);
    }
    BARACUDA_ON_DEVICE(call, write_edges, search, out)
    return {edges.tensor, shifts.tensor, count.tensor};
  };
  int64_t mean_room = NeighborTuning::kMeanStashedEdges;
  if (limits.capacity)
    mean_room = std::min<int64_t>(2 * *limits.capacity / (inputs.queries.count + 1) + 1,
                                  NeighborTuning::kMaxStashedEdges);
  mean_room = std::min(mean_room, limits.max_neighbors.value_or(mean_room));
  return with_job<RadiusSearch>(call, inputs.points, run, inputs, mean_room);
}

RadiusResult radius_neighbors(Tensor points, double r, OptionalTensor queries, OptionalTensor batch,
                              OptionalTensor query_batch, OptionalSize num_examples, bool loop,
                              OptionalTensor cell, OptionalTensor pbc, int64_t periodic_axes,
                              OptionalSize max_neighbors, OptionalSize capacity,
                              bool allow_overflow) {
  const Call call("radius_neighbors", points);
  Operands operands(call);
  if (pbc && !cell) fail(call.op, "pbc needs a cell, got None");
  const Cells cells = cell ? operands.cells(*cell, pbc, periodic_axes, num_examples) : Cells{};
  Inputs inputs = operands.inputs(points, queries, batch, query_batch, num_examples, loop);
  if (cell && inputs.points.dims != kAxes) {
    fail(call.op, "points in a cell must have 3 dims, got ", inputs.points.dims);
  }
  operands.require_not_negative("max_neighbors", max_neighbors);
  operands.require_not_negative("capacity", capacity);
  if (capacity > kMaxGraphSize) {
    fail(call.op, "capacity must be at most ", kMaxGraphSize, " to fit in memory, got ", *capacity);
  }
  inputs.radius = r;
  inputs.cells = cells;
  return search_radius(call, inputs, cell.has_value(), {max_neighbors, capacity, allow_overflow});
}

// The rules of pyg-lib: a cap keeps the lowest indices, and other queries may skip their own index.
Tensor radius_lowest(Tensor points, double r, OptionalTensor queries, OptionalTensor batch,
                     OptionalTensor query_batch, bool skips_own_index, int64_t max_neighbors) {
  const Call call("radius_neighbors", points);
  Operands operands(call);
  Inputs inputs = operands.inputs(points, queries, batch, query_batch, std::nullopt, true);
  operands.require_not_negative("max_neighbors", max_neighbors);
  inputs.radius = r;
  inputs.skips_own_index = skips_own_index;
  return std::get<0>(
      search_radius(call, inputs, false, {max_neighbors, std::nullopt, false, true}));
}

std::tuple<Tensor, Tensor> nearest_neighbors(Tensor points, int64_t k, OptionalTensor queries,
                                             OptionalTensor batch, OptionalTensor query_batch,
                                             OptionalSize num_examples, bool loop,
                                             std::string metric) {
  const Call call("nearest_neighbors", points);
  Operands operands(call);
  Inputs inputs = operands.inputs(points, queries, batch, query_batch, num_examples, loop);
  inputs.cosine = metric == "cosine";
  if (!inputs.cosine && metric != "euclidean")
    fail(call.op, "metric must be euclidean or cosine, got ", metric);
  inputs.compares_all_pairs =
      call.stream.target.cuda && inputs.points.dims + inputs.cosine > NeighborTuning::kMaxTreeDims;
  operands.require_not_negative("k", k);
  const int64_t size = checked_elements(call.op, {inputs.queries.count, k});
  const Operand edges = call.allocate({2, size}, DType::kInt64);
  const Operand count = call.allocate({}, DType::kInt64);
  launch_fill(call.stream, FillArgs::dense(count.write(), sizeof(int64_t), 1, size));
  const NearestArgs args{k, data_of<int64_t>(edges), data_of<int64_t>(edges) + size,
                         data_of<uint64_t>(count)};
  const auto run = [&](const auto& clouds) {
    BARACUDA_ON_DEVICE(call, build_clouds, clouds, nullptr)
    BARACUDA_ON_DEVICE(call, find_nearest, clouds, args)
  };
  if (size > 0) with_job<Clouds>(call, inputs.points, run, inputs);
  return {edges.tensor, count.tensor};
}

Tensor farthest_points(Tensor tensor, int64_t count, OptionalTensor batch, OptionalSize examples,
                       OptionalTensor start) {
  const Call call("farthest_points", tensor);
  if (batch && !examples) fail(call.op, "a batch needs num_examples, got None");
  const int64_t num_examples = examples.value_or(1);
  Operands operands(call);
  const Points points = operands.points("points", tensor, "batch", batch, num_examples);
  operands.require_not_negative("count", count);
  std::optional<Operand> starts;
  if (start) {
    starts = call.id_list("start", *start);
    if (starts->numel != num_examples) {
      fail(call.op, "start must have an index for each of the ", num_examples, " examples, got ",
           starts->numel);
    }
    starts = call.contiguous(*starts);
  }
  const Operand samples = call.allocate({num_examples, count}, DType::kInt64);
  const auto run = [&](auto& sampling) {
    if (points.batch.data) {
      sampling.grouping = sampling.grouping_buffers.grouping(call.stream, sampling.grouping_problem,
                                                             points.batch, {});
    }
    if (starts) sampling.starts = starts->indices();
    sampling.count = count;
    sampling.samples = data_of<int64_t>(samples);
    BARACUDA_ON_DEVICE(call, sample_farthest, sampling)
  };
  if (samples.numel > 0) with_job<Sampling>(call, points, run, points, call.stream.target);
  return samples.tensor;
}

void add_kernels(Library& m) {
  m.impl("radius_neighbors", TORCH_BOX(&radius_neighbors));
  m.impl("_radius_lowest", TORCH_BOX(&radius_lowest));
  m.impl("nearest_neighbors", TORCH_BOX(&nearest_neighbors));
  m.impl("farthest_points", TORCH_BOX(&farthest_points));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def(
      "radius_neighbors(Tensor points, float r, Tensor? queries=None, Tensor? batch=None, "
      "Tensor? query_batch=None, SymInt? num_examples=None, bool loop=False, Tensor? cell=None, "
      "Tensor? pbc=None, int periodic_axes=7, SymInt? max_neighbors=None, SymInt? capacity=None, "
      "bool allow_overflow=False) -> (Tensor edge_index, Tensor shifts, Tensor count)");
  m.def(
      "_radius_lowest(Tensor points, float r, Tensor? queries, Tensor? batch, Tensor? query_batch, "
      "bool skips_own_index, int max_neighbors) -> Tensor");
  m.def(
      "nearest_neighbors(Tensor points, SymInt k, Tensor? queries=None, Tensor? batch=None, "
      "Tensor? query_batch=None, SymInt? num_examples=None, bool loop=False, str "
      "metric=\"euclidean\") "
      "-> (Tensor edge_index, Tensor count)");
  m.def(
      "farthest_points(Tensor points, SymInt count, Tensor? batch=None, SymInt? num_examples=None, "
      "Tensor? start=None) -> Tensor");
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda::neighbors
