#include "binding/overlap.h"

#include <algorithm>
#include <map>

namespace baracuda {
namespace {

// Two elements meet if some choice of steps along the dims covers the distance between them.
class StepSearch {
 public:
  // Allows between `least` and `most` steps of `stride`.
  void allow(int64_t stride, int64_t least, int64_t most) {
    if (stride == 0) return;
    steps_[stride].first += least;
    steps_[stride].second += most;
  }

  bool reaches(int64_t distance) {
    int64_t low = 0, high = 0;
    for (const auto& [stride, range] : steps_) {
      low += stride * range.first;
      high += stride * range.second;
    }
    return search(steps_.begin(), distance, low, high);
  }

 private:
  using Steps = std::map<int64_t, std::pair<int64_t, int64_t>, std::greater<>>;

  static int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

  // Tries only the step counts that leave a distance which the smaller strides can span.
  bool search(Steps::const_iterator dim, int64_t distance, int64_t low, int64_t high) {
    if (dim == steps_.end()) return distance == 0;
    const auto [stride, range] = *dim;
    low -= stride * range.first;
    high -= stride * range.second;
    const int64_t first = std::max(range.first, -floor_div(high - distance, stride));
    const int64_t last = std::min(range.second, floor_div(distance - low, stride));
    for (int64_t count = first; count <= last; ++count) {
      if (--budget_ < 0 || search(std::next(dim), distance - count * stride, low, high))
        return true;
    }
    return false;
  }

  Steps steps_;
  int64_t budget_ = 1 << 22;
};

int64_t span_bytes(const Operand& x) {
  int64_t last = 0;
  for (int64_t d = 0; d < x.rank; ++d) last += (x.sizes[d] - 1) * x.strides[d];
  return (last + 1) * size_of(x.dtype);
}

void allow_bytes_of(const Operand& x, bool forwards, StepSearch& search) {
  const auto allow = [&](int64_t stride, int64_t size) {
    search.allow(stride, forwards ? 0 : 1 - size, forwards ? size - 1 : 0);
  };
  allow(1, size_of(x.dtype));
  for (int64_t d = 0; d < x.rank; ++d) allow(x.strides[d] * size_of(x.dtype), x.sizes[d]);
}

}  // namespace

bool overlaps_itself(const Operand& x) {
  if (x.numel <= 1 || x.tensor.is_contiguous()) return false;
  // Two different indices first differ in some dim d.
  for (int64_t d = 0; d < x.rank; ++d) {
    if (x.sizes[d] == 1) continue;
    StepSearch search;
    search.allow(x.strides[d], 1, x.sizes[d] - 1);
    for (int64_t e = d + 1; e < x.rank; ++e) {
      search.allow(x.strides[e], 1 - x.sizes[e], x.sizes[e] - 1);
    }
    if (search.reaches(0)) return true;
  }
  return false;
}

bool overlap(const Operand& a, const Operand& b) {
  if (a.numel == 0 || b.numel == 0) return false;
  const int64_t distance =
      reinterpret_cast<intptr_t>(b.read()) - reinterpret_cast<intptr_t>(a.read());
  if (distance >= span_bytes(a) || -distance >= span_bytes(b)) return false;
  StepSearch search;
  allow_bytes_of(a, true, search);
  allow_bytes_of(b, false, search);
  return search.reaches(distance);
}

}  // namespace baracuda
