// Nearest and radius searches on the CPU. Threads share out the queries, in their sorted order.
#include <numeric>

#include "neighbors/cpu/fused.h"
#include "neighbors/nearest.h"
#include "neighbors/radius.h"
#include "neighbors/stash.h"

namespace baracuda::cpu {
namespace {

using namespace neighbors;

constexpr int64_t kQueryElements = 512;  // about what a query costs

// Places each key by counting the lesser ones, which needs no branch.
void sort_few(uint32_t* keys, int count) {
  if (std::is_sorted(keys, keys + count)) return;
  constexpr int kBatch = 16;
  int32_t words[kStashBufferSize], ranks[kStashBufferSize];
  for (int i = 0; i < round_up(count, kBatch); ++i) words[i] = i < count ? keys[i] ^ INT32_MIN : 0;
  for (int first = 0; first < count; first += kBatch) {
    int32_t lesser[kBatch] = {};
    for (int j = 0; j < count; ++j) {
#pragma GCC unroll 2
      for (int i = 0; i < kBatch; ++i) lesser[i] += words[j] < words[first + i];
    }
    std::copy_n(lesser, kBatch, ranks + first);
  }
  for (int i = 0; i < count; ++i) keys[ranks[i]] = words[i] ^ INT32_MIN;
}

// By digits, if the keys are few enough for a copy on the stack and enough to repay a pass.
template <class Key>
void sort_many(Key* keys, int64_t count, int bits) {
  constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits, kLeast = 64, kMost = 4096;
  if (count < kLeast || count > kMost) return std::sort(keys, keys + count);
  Key spare[kMost], *from = keys, *to = spare;
  for (int shift = 0; shift < bits; shift += kDigitBits, std::swap(from, to)) {
    int starts[kDigits] = {};
    for (int i = 0; i < count; ++i) ++starts[(from[i] >> shift) % kDigits];
    std::exclusive_scan(starts, starts + kDigits, starts, 0);
    for (int i = 0; i < count; ++i) to[starts[(from[i] >> shift) % kDigits]++] = from[i];
  }
  if (from != keys) std::copy_n(from, count, keys);
}

}  // namespace

template <class T>
void find_nearest(const Clouds<T>& clouds, const NearestArgs& args) {
  fused_for(clouds.queries.count, kQueryElements * clouds.points.dims,
            [&](int64_t place) { neighbors::find_nearest(clouds, args, place); });
}

template <class T>
void count_edges(const RadiusSearch<T>& search) {
  const int64_t queries = search.clouds.queries.count;
  fused_for(queries, kQueryElements, [&](int64_t place) {
    uint32_t keys[kStashBufferSize];
    stash_edges(search, place, keys, [&](int count) { sort_few(keys, count); });
  });
  fused_for(search.status->unstashed, kQueryElements,
            [&](int64_t i) { count_unstashed(search, search.unstashed[i]); });
  search.offsets[queries] = 0;
  std::exclusive_scan(search.offsets, search.offsets + queries + 1, search.offsets, int64_t{0});
  *search.count = search.status->edges = search.offsets[queries];
}

template <class T>
void write_edges(const RadiusSearch<T>& search, const EdgeList& out) {
  fused_for(search.clouds.queries.count, NeighborTuning::kMeanStashedEdges,
            [&](int64_t index) { write_stashed(search, out, index); });
  fused_for(search.status->unstashed, kQueryElements, [&](int64_t i) {
    uint32_t keys[NeighborTuning::kSharedEdges];
    write_unstashed(search, out, search.unstashed[i], keys,
                    [](auto... arguments) { sort_many(arguments...); });
  });
  for (int64_t edge = search.status->edges; edge < out.capacity; ++edge) pad_edge(out, edge);
}

template void find_nearest(const Clouds<float>&, const NearestArgs&);
template void find_nearest(const Clouds<double>&, const NearestArgs&);
template void count_edges(const RadiusSearch<float>&);
template void count_edges(const RadiusSearch<double>&);
template void write_edges(const RadiusSearch<float>&, const EdgeList&);
template void write_edges(const RadiusSearch<double>&, const EdgeList&);

}  // namespace baracuda::cpu
