// msort on the CPU. A worker owns a tile of neighbouring rows: short ones share a sorting network,
// and strided ones share cache lines. When rows are long and few, all threads share each row.
#include "common/ordered_key.h"
#include "primitives/cpu/network.h"
#include "primitives/cpu/radix.h"
#include "sort/kernels.h"

namespace baracuda::cpu {
namespace {

constexpr int64_t kMaxTileRows = 2 * kNetworkRows;
constexpr int64_t kMaxTileElements = 1 << 20;
constexpr size_t kStackBytes = 66 << 10;  // spares rows of up to 4096 a workspace
constexpr int64_t kPrefetchSteps = 8;     // along strided rows, which the hardware does not foresee

struct Tiling {
  explicit Tiling(const SortProblem& p) : by_network(sort_variant(p) == Variant::kNetwork) {
    const int64_t wanted = by_network ? p.rows() : std::min(p.inner, kMaxTileElements / p.length);
    rows = std::clamp<int64_t>(wanted, 1, kMaxTileRows);
    pitch = ceil_div(p.length, 16) * 16 | 16;  // an odd number of cache lines, to spread over sets
    tiles = ceil_div(p.rows(), rows);
    shares_rows = p.length > RadixSorterTuning::kCacheLength &&
                  p.length / kTaskElements > std::min(tiles, kMaxWorkers / 2);
    workers =
        shares_rows ? 1 : std::min({tiles, ceil_div(p.elements(), kTaskElements), kMaxWorkers});
  }

  bool by_network, shares_rows;
  int64_t rows, pitch, tiles, workers;
};

struct WorkerBuffers {
  WorkerBuffers(Workspace& workspace, const SortProblem& p, const Tiling& tiling)
      : words(workspace.take<uint64_t>(tiling.rows * tiling.pitch)),
        staged(workspace.take(p.inner > 1 ? tiling.rows * tiling.pitch * size_of(p.dtype) : 0)),
        radix(workspace, p.length, tiling.shares_rows) {}

  uint64_t* words;
  void* staged;  // strided rows, made contiguous
  RadixScratch radix;
};

template <class Bits>
class Tile {
 public:
  Tile(const SortProblem& problem, const SortArgs& args, const Tiling& tiling,
       const WorkerBuffers& buffers)
      : problem_(problem),
        args_(args),
        tiling_(tiling),
        buffers_(buffers),
        order_(problem.dtype, args.descending) {}

  void sort(int64_t tile) {
    locate(tile);
    if (problem_.inner > 1) in_parts([&](int64_t begin, int64_t end) { stage(begin, end); });
    if (tiling_.by_network) {
      sort_short_rows();
    } else {
      for (int64_t r = 0; r < rows_; ++r) sorter(r).sort(words(r), problem_.length);
    }
    switch_indices(args_.indices, [&](auto* indices) {
      in_parts([&](int64_t begin, int64_t end) { write(indices, begin, end); });
    });
  }

 private:
  const Bits* input() const { return static_cast<const Bits*>(args_.input); }
  Bits* staged(int64_t r) const { return static_cast<Bits*>(buffers_.staged) + r * tiling_.pitch; }
  const Bits* row(int64_t r) const { return problem_.inner > 1 ? staged(r) : input() + starts_[r]; }
  uint64_t* words(int64_t r) const { return buffers_.words + r * tiling_.pitch; }

  auto sorter(int64_t r) const {
    return RadixSorter(buffers_.radix,
                       [order = order_, row = row(r)](int64_t i) { return order.encode(row[i]); });
  }

  template <class Body>
  void in_parts(const Body& body) const {
    for_each_part(problem_.length, parts_for(problem_.length, buffers_.radix.max_parts),
                  [&](int64_t, int64_t begin, int64_t end) { body(begin, end); });
  }

  void locate(int64_t tile) {
    const int64_t first = tile * tiling_.rows, inner = problem_.inner;
    rows_ = std::min(tiling_.rows, problem_.rows() - first);
    for (int64_t r = 0, outer = first / inner, column = first % inner; r < rows_; ++r) {
      starts_[r] = outer * problem_.length * inner + column;
      if (++column == inner) column = 0, ++outer;
    }
  }

  // Fetches what the tile's rows hold some steps after `i`.
  template <class T>
  void prefetch(const T* array, int64_t i) const {
    const T* ahead = array + std::min(i + kPrefetchSteps, problem_.length - 1) * problem_.inner;
    for (const int64_t r : {int64_t{0}, rows_ / 2, rows_ - 1}) {
      __builtin_prefetch(ahead + starts_[r]);
    }
  }

  void stage(int64_t begin, int64_t end) const {
    const int64_t rows = rows_, pitch = tiling_.pitch;
    for (int64_t i = begin; i < end; ++i) {
      prefetch(input(), i);
      const Bits* from = input() + i * problem_.inner;
      Bits* to = staged(0) + i;
      for (int64_t r = 0; r < rows; ++r) to[r * pitch] = from[starts_[r]];
    }
  }

  void sort_short_rows() const {
    const int64_t length = problem_.length;
    Packing packings[kMaxTileRows];
    if constexpr (sizeof(Bits) == 8) {
      for (int64_t r = 0; r < rows_; ++r) packings[r] = sorter(r).pack(words(r), length);
    } else {
      // Shorter keys fit a word whole, so no row needs a look at its range.
      vectorised([this, length, order = order_, whole = whole_keys()] {
        for (int64_t r = 0; r < rows_; ++r) {
          const Bits* from = row(r);
          uint64_t* to = words(r);
          for (int64_t i = 0; i < length; ++i) to[i] = whole.word(order.encode(from[i]), i);
        }
      });
    }
    for (int64_t r = 0; r < rows_; r += kNetworkRows) {
      sort_by_network(words(r), rows_ - r, length, tiling_.pitch);
    }
    for (int64_t r = 0; r < rows_; ++r) sorter(r).settle_ties(words(r), length, packings[r]);
  }

  Packing whole_keys() const { return {0, 0, 8 * sizeof(Bits), buffers_.radix.position_bits}; }

  // Values are copied from the input, which keeps the bits of zeros and NaNs.
  template <class Index>
  void write(Index* indices, int64_t begin, int64_t end) const {
    Bits* values = static_cast<Bits*>(args_.values);
    const Packing packing = whole_keys();
    const int64_t rows = rows_, pitch = tiling_.pitch, inner = problem_.inner;
    const auto put = [=](int64_t place, uint64_t word, const Bits* row) {
      const int64_t position = packing.position(word);
      values[place] = row[position];
      indices[place] = static_cast<Index>(position);
    };
    if (inner == 1) {
      for (int64_t r = 0; r < rows; ++r) {
        const int64_t start = starts_[r];
        const uint64_t* sorted = words(r);
        const Bits* from = input() + start;
        for (int64_t i = begin; i < end; ++i) put(start + i, sorted[i], from);
      }
      return;
    }
    const uint64_t* sorted = words(0);
    const Bits* from = staged(0);
    for (int64_t i = begin; i < end; ++i) {
      prefetch(values, i);
      prefetch(indices, i);
      for (int64_t r = 0; r < rows; ++r) {
        put(starts_[r] + i * inner, sorted[r * pitch + i], from + r * pitch);
      }
    }
  }

  const SortProblem& problem_;
  const SortArgs& args_;
  const Tiling& tiling_;
  const WorkerBuffers& buffers_;
  const KeyOrder<Bits> order_;
  int64_t rows_ = 0;
  int64_t starts_[kMaxTileRows] = {};  // of each row, in the input and the outputs
};

void sort_tiles(const SortProblem& problem, const SortArgs& args, const Tiling& tiling,
                int64_t begin, int64_t end, void* scratch) {
  Workspace workspace(scratch);
  const WorkerBuffers buffers(workspace, problem, tiling);
  switch_bits(size_of(problem.dtype), [&](auto zero) {
    Tile<decltype(zero)> tile(problem, args, tiling, buffers);
    for (int64_t t = begin; t < end; ++t) tile.sort(t);
  });
}

}  // namespace

Variant sort_variant(const SortProblem& problem) {
  return problem.length <= kMaxNetworkLength ? Variant::kNetwork : Variant::kRadix;
}

size_t sort_workspace(const SortProblem& problem) {
  const Tiling tiling(problem);
  const size_t worker_bytes = bytes_for<WorkerBuffers>(problem, tiling);
  return worker_bytes <= kStackBytes ? 0 : tiling.workers * worker_bytes;
}

void sort(const SortProblem& problem, const SortArgs& args, void* workspace) {
  const Tiling tiling(problem);
  const size_t worker_bytes = bytes_for<WorkerBuffers>(problem, tiling);
  const auto work = [&](int64_t begin, int64_t end, int64_t worker) {
    if (worker_bytes > kStackBytes) {
      char* share = static_cast<char*>(workspace) + worker * worker_bytes;
      return sort_tiles(problem, args, tiling, begin, end, share);
    }
    char scratch[kStackBytes];
    sort_tiles(problem, args, tiling, begin, end, scratch);
  };
  parallel_for(tiling.tiles, tiling.rows * problem.length, tiling.workers, work);
}

}  // namespace baracuda::cpu
