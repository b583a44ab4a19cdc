// Takes a warp through its items, a batch of edges at a time. plan.h defines the words.
#pragma once

#include "common/launch.cuh"
#include "common/vector.cuh"
#include "graph/plan.h"

namespace baracuda::gpu {

constexpr int kBatch = GraphTuning::kBatch, kItemEdges = GraphTuning::kItemEdges;

static_assert(kItemEdges >= kLongTarget);

// Launch bounds that leave a thread 64 registers, and 80.
constexpr int kLeanBlocks = 4, kRoomyBlocks = 3;

struct Item {
  enum Kind { kAbsent, kWhole, kFirst, kLater };  // the last two are parts of a long target

  uint32_t target, begin;
  int count;
  Kind kind;
};

// Where a target's edges are cut within one stretch: at a multiple of the stretch's length past the
// target's first place.
struct Cut {
  uint32_t target;
  Places places;
  int64_t place;

  __device__ bool is_inside() const { return place > places.begin && place < places.end; }
};

__device__ __forceinline__ Cut cut_in(const Adjacency& graph, int64_t stretch, int length_shift) {
  const int64_t start = stretch << length_shift;
  const uint32_t target = start < graph.edge_count ? graph.targets[start] : graph.target_count;
  if (target >= graph.target_count) return {};
  const Places places = graph.places_of(target);
  return {target, places, start + ((places.begin - start) & ((int64_t{1} << length_shift) - 1))};
}

__device__ __forceinline__ Item later_item(const Adjacency& graph, int64_t stretch) {
  const Cut cut = cut_in(graph, stretch, ceil_log2(kItemEdges));
  if (!cut.is_inside()) return {};
  const uint32_t begin = cut.place;
  return {cut.target, begin,
          static_cast<int>(Adjacency::at_most(cut.places.end - begin, kItemEdges)), Item::kLater};
}

__device__ __forceinline__ Item first_item(const Adjacency& graph, int64_t visit) {
  const uint32_t target = visit < graph.target_count ? graph.visits[visit] : graph.target_count;
  if (target >= graph.target_count) return {};
  const auto [begin, end] = graph.places_of(target);
  if (end - begin > kItemEdges) return {target, begin, kItemEdges, Item::kFirst};
  return {target, begin, static_cast<int>(end - begin), Item::kWhole};
}

// This thread's lane among all the teams of a row.
__device__ __forceinline__ uint32_t row_lane(const Walk& walk) {
  const uint32_t slab = blockIdx.x / walk.slab_teams / walk.item_blocks;
  const uint32_t team = slab * walk.slab_teams + blockIdx.x % walk.slab_teams;
  return (team << walk.team_shift) + (threadIdx.x & ((1 << walk.team_shift) - 1));
}

// The first of a lane's kLaneVectors vectors. The others follow a cache line apart.
template <int kLaneVectors>
__device__ __forceinline__ uint32_t first_vector(uint32_t lane) {
  return lane / kBatch * kBatch * kLaneVectors + lane % kBatch;
}

// Which of the blocks over the visits comes at `turn`.
__device__ __forceinline__ uint32_t visiting_block(const Walk& walk, uint32_t turn) {
  const uint32_t plain =
      walk.item_blocks - walk.stretch_blocks - walk.lead_windows * walk.window_blocks;
  if (turn < walk.lead_windows) return plain + turn * walk.window_blocks;
  turn -= walk.lead_windows;
  return turn < plain ? turn : turn + 1 + (turn - plain) / (walk.window_blocks - 1);
}

// A value of the lane that fetched edge `j` of this lane's batch.
template <class T>
__device__ __forceinline__ T of_edge(T value, int j) {
  return __shfl_sync(kWholeWarp, value, j, kBatch);
}

// Each of kBatch neighbouring lanes calls task.fetch(place) for one edge of a batch, while the
// batch before is consumed: a row's load then never waits for its index. Past an item's end the
// lanes fetch its last edge again, so that loads need no condition, which would make them wait for
// each other. The whole warp calls start(), consume() and finish() together.
template <class Task>
__device__ __forceinline__ void walk_items(const Adjacency& graph, const Walk& walk, Task& task) {
  const int lane = threadIdx.x % 32, team_bits = 5 - walk.team_shift;
  const uint32_t block = blockIdx.x / walk.slab_teams % walk.item_blocks;
  const bool later = block < walk.stretch_blocks;
  if (later && !graph.has_long[0]) return;
  const int rounds = later ? 1 : 1 << walk.round_shift;
  const int64_t first = int64_t{later ? block : visiting_block(walk, block - walk.stretch_blocks)} *
                            (blockDim.x >> walk.team_shift) +
                        (threadIdx.x / 32 << team_bits);

  // Lane i looks up the warp's item i. A window's visits go from long to short, so each round
  // takes its items from another part of the window.
  Item held{};
  if (const int round = lane >> team_bits; round < rounds) {
    const int part = GraphTuning::kWindowTargets >> walk.round_shift, within = first & (part - 1);
    const int64_t visit = ((first - within) << walk.round_shift) + round * part + within;
    held = later ? later_item(graph, first + lane)
                 : first_item(graph, visit + (lane & ((1 << team_bits) - 1)));
  }
  const int held_size = held.count << 2 | held.kind;
  const auto item_of = [&](int round) {
    const int holder = (round << team_bits) + (lane >> walk.team_shift);
    const int size = __shfl_sync(kWholeWarp, held_size, holder);
    return Item{__shfl_sync(kWholeWarp, held.target, holder),
                __shfl_sync(kWholeWarp, held.begin, holder), size >> 2,
                static_cast<Item::Kind>(size & 3)};
  };
  const auto fetch = [&](const Item& item, int done) {
    return task.fetch(item.count > 0 ? item.begin + min(done + lane % kBatch, item.count - 1) : 0);
  };

  typename Task::Fetched upcoming{};
  if (graph.edge_count > 0) upcoming = fetch(item_of(0), 0);
  for (int round = 0; round < rounds; ++round) {
    auto fetched = upcoming;
    if (graph.edge_count > 0 && round + 1 < rounds) upcoming = fetch(item_of(round + 1), 0);
    const Item item = item_of(round);
    task.start(fetched, item);
#pragma unroll 1
    for (int done = 0; __any_sync(kWholeWarp, done < item.count); done += kBatch) {
      const auto next = fetch(item, done + kBatch);
      task.consume(fetched, item, done);
      fetched = next;
    }
    task.finish(item_of(round));
  }
}

// One vector of each row of a table.
template <class T, int kWidth>
class VectorColumn {
 public:
  __device__ VectorColumn(const Rows& rows, uint32_t vector)
      : first_(static_cast<const char*>(rows.data) + int64_t{vector} * kWidth * sizeof(T)),
        row_bytes_(rows.row_bytes) {
#ifdef __CUDA_ARCH__
    // Keeps the compiler from working the address out again for every load.
    asm("" : "+l"(first_));
    __builtin_assume(__isGlobal(first_));
#endif
  }

  __device__ __forceinline__ const Vector<T, kWidth>& operator[](uint32_t row) const {
    return *reinterpret_cast<const Vector<T, kWidth>*>(first_ + row * row_bytes_);
  }

 private:
  const char* first_;
  uint64_t row_bytes_;
};

}  // namespace baracuda::gpu
