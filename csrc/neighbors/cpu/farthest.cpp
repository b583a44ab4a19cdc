// Farthest-point sampling on the CPU. Threads share out the examples.
#include "neighbors/farthest.h"

#include "neighbors/cpu/fused.h"

namespace baracuda::cpu {
namespace {

using namespace neighbors;

constexpr uint32_t kStretch = 256;  // points whose sums stay in the nearest cache

// Brings the distances up to date with `sample`, and returns the farthest point, or kNone if no
// point is any distance away.
template <class T>
uint32_t next_sample(const SampledExample<T>& example, int64_t dims, uint32_t sample) {
  // As integers, since a compiler may not reorder a maximum of floats.
  using Bits = std::make_signed_t<BitsOf<T>>;
  Bits farthest = 0;
  uint32_t stretch = kNone;
  for (uint32_t begin = 0; begin < example.size; begin += kStretch) {
    const int count = std::min(kStretch, example.size - begin);
    T sums[kStretch] = {};
    for (int64_t dim = 0; dim < dims; ++dim) {
      const T *const others = example.coordinates(dim) + begin,
                     own = example.coordinates(dim)[sample];
      for (int i = 0; i < count; ++i) sums[i] = add_square(others[i] - own, sums[i]);
    }
    T* const distances = example.distances + begin;
    Bits most = 0;
    for (int i = 0; i < count; ++i) {
      distances[i] = sums[i] < distances[i] ? sums[i] : distances[i];
      most = std::max(most, bit_cast<Bits>(distances[i]));
    }
    if (most > farthest) farthest = most, stretch = begin;
  }
  if (stretch == kNone) return kNone;
  const T* const end = example.distances + example.size;
  return std::find<const T*>(example.distances + stretch, end, bit_cast<T>(farthest)) -
         example.distances;
}

template <class T>
void sample_example(const Sampling<T>& sampling, int64_t number) {
  const SampledExample<T> example(sampling, number);
  for (uint32_t point = 0; point < example.size; ++point) example.load(point);
  uint32_t sample = example.given_start();
  for (uint32_t point = 0; point < example.size && sample == kNone; ++point) {
    if (example.distances[point] > 0) sample = point;
  }
  int64_t taken = 0;
  for (; sample != kNone && taken < sampling.count; ++taken) {
    example.samples[taken] = sample;
    sample = next_sample(example, sampling.points.dims, sample);
  }
  taken = example.take_copies(taken);
  for (int64_t i = 0; i < sampling.count; ++i) example.finish(i, taken);
}

}  // namespace

template <class T>
void sample_farthest(const Sampling<T>& sampling) {
  const int64_t examples = sampling.points.examples;
  const int64_t mean_size = std::min(sampling.points.count / examples + 1, kTaskElements);
  fused_for(examples, mean_size * sampling.count,
            [&](int64_t number) { sample_example(sampling, number); });
}

template void sample_farthest(const Sampling<float>&);
template void sample_farthest(const Sampling<double>&);

}  // namespace baracuda::cpu
