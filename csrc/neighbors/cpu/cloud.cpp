// Builds clouds on the CPU.
#include "neighbors/cpu/fused.h"
#include "neighbors/kernels.h"

namespace baracuda::cpu {
namespace {

using namespace neighbors;

constexpr int64_t kSiteElements = 32;  // about what one step costs for a site
constexpr int kTaskMerges = 13;

// Merges two sorted runs without a branch on the order, which no CPU could predict.
template <class T>
void merge(const Site<T>* from, int64_t begin, int64_t middle, int64_t end, Site<T>* to) {
  int64_t left = begin, right = middle, out = begin;
  if (middle < end && precedes(from[middle], from[middle - 1])) {
    while (left < middle && right < end) {
      const bool takes_right = precedes(from[right], from[left]);
      to[out++] = from[takes_right ? right : left];
      right += takes_right;
      left += !takes_right;
    }
  }
  std::copy(from + right, from + end, std::copy(from + left, from + middle, to + out));
}

// Merges the runs in [begin, end) until they are of `size`. Each doubling changes sides.
template <class T>
void merge_up(Site<T>* from, Site<T>* to, int64_t begin, int64_t end, int64_t run, int64_t size) {
  for (; run < size; run *= 2, std::swap(from, to)) {
    for (int64_t first = begin; first < end; first += 2 * run) {
      merge(from, first, std::min(first + run, end), std::min(first + 2 * run, end), to);
    }
  }
}

// The end of the sites from `begin` on that are of `example`.
template <class T>
uint32_t end_of_example(const Cloud<T>& cloud, uint32_t begin, uint32_t example) {
  while (begin < cloud.count && cloud.sites[begin].example() == example) ++begin;
  return begin;
}

// If examples come one after another, small ones keep the order of their indices, and so their
// edges are found in order. Returns whether that leaves nothing to sort.
template <class T>
bool order_small_examples(const Cloud<T>& cloud) {
  Site<T>* const sites = cloud.sites;
  const auto by_example = [](const Site<T>& a, const Site<T>& b) { return a.key < b.key; };
  if (!std::is_sorted(sites, sites + cloud.count, by_example)) return false;
  bool all_are_small = true;
  for (uint32_t begin = 0, end; begin < cloud.count; begin = end) {
    const uint32_t example = sites[begin].example();
    end = end_of_example(cloud, begin, example);
    if (end - begin <= NeighborTuning::kMaxUnsortedSites || example == kNone) {
      for (uint32_t index = begin; index < end; ++index) sites[index].order_by_index();
    } else {
      all_are_small = false;
    }
  }
  return all_are_small;
}

template <class T>
void sort_sites(const Cloud<T>& cloud) {
  const int64_t count = cloud.count;
  Site<T>*from = cloud.sites, *to = cloud.spare_sites;
  const int all_bits = ceil_log2(count);
  if (all_bits % 2) std::swap(from, to);
  const Grid<T> grid = Grid<T>::around(cloud.sites, count);
  fused_for(count, kSiteElements, [&](int64_t index) {
    Site<T> site = cloud.sites[index];
    if (!site.has_order()) grid.place(site);
    from[index] = site;
  });
  // The first tasks each merge many times, in their cache, so that threads meet less often.
  for (int bits = 0; bits < all_bits;) {
    const int merges = std::min(bits == 0 ? kTaskMerges : 1, all_bits - bits);
    const int64_t size = int64_t{1} << (bits + merges);
    fused_for(ceil_div(count, size), size * kSiteElements, [=](int64_t task) {
      merge_up(from, to, task * size, std::min((task + 1) * size, count), size >> merges, size);
    });
    if (merges % 2) std::swap(from, to);
    bits += merges;
  }
}

template <class T>
void find_ranges(const Cloud<T>& cloud, const Cloud<T>& searched) {
  Range range{};
  for (uint32_t begin = 0, end; begin < cloud.count; begin = end) {
    const uint32_t example = cloud.sites[begin].example();
    end = end_of_example(cloud, begin, example);
    range.begin = range.end;
    while (range.begin < searched.count && searched.sites[range.begin].example() < example)
      ++range.begin;
    range.end = example == kNone ? range.begin : end_of_example(searched, range.begin, example);
    std::fill(cloud.ranges + begin, cloud.ranges + end, range);
  }
}

template <class T>
void build(const Inputs& inputs, const Cloud<T>& cloud, const Cloud<T>& searched, Status* status) {
  if (cloud.count == 0) return;
  fused_for(cloud.count, kSiteElements + cloud.dims,
            [&](int64_t index) { cloud.sites[index] = locate(inputs, cloud, index, status); });
  if (!order_small_examples(cloud)) sort_sites(cloud);
  if (cloud.roles & kAsking) find_ranges(cloud, searched);
  fused_for(cloud.padded_nodes(0), kLanes * (kSiteElements + cloud.dims),
            [&](int64_t leaf) { pack_leaf(inputs, cloud, leaf); });
  for (int level = 1; level < cloud.levels; ++level) {
    for (int64_t node = 0; node < cloud.padded_nodes(level); ++node)
      enclose_group(cloud, level, node);
  }
}

}  // namespace

template <class T>
void build_clouds(const Clouds<T>& clouds, Status* status) {
  build(clouds.inputs, clouds.points, clouds.points, status);
  if (!clouds.are_one) build(clouds.inputs, clouds.queries, clouds.points, status);
}

template void build_clouds(const Clouds<float>&, Status*);
template void build_clouds(const Clouds<double>&, Status*);

}  // namespace baracuda::cpu
