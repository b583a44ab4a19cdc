// fill on the CPU. A task owns a range of elements, and writes it in lines of the innermost dim.
#include "fill/kernels.h"
#include "primitives/cpu/parallel.h"

namespace baracuda::cpu {

namespace {

template <class Bits>
void fill_range(const FillArgs& args, int64_t begin, int64_t end) {
  vectorised([=, bits = static_cast<Bits>(args.bits)] {
    const OffsetMap& map = args.offsets;
    const int64_t length = map.sizes[0], stride = map.strides[0];
    for (int64_t i = begin; i < end;) {
      // Lines of one plane follow each other without a division.
      const int64_t skipped = i % length, count = std::min(end - i, length - skipped);
      const int64_t lines =
          count < length || map.rank == 1
              ? 1
              : std::min((end - i) / length, map.sizes[1] - i / length % map.sizes[1]);
      Bits* first = static_cast<Bits*>(args.data) + map(i);
      for (int64_t l = 0; l < lines; ++l) {
        Bits* line = first + l * map.strides[1];
        if (stride == 1) {
          std::fill_n(line, count, bits);
        } else {
          for (int64_t k = 0; k < count; ++k) line[k * stride] = bits;
        }
      }
      i += lines * count;
    }
  });
}

}  // namespace

void fill(const FillArgs& args) {
  switch_bits(args.element_size, [&](auto zero) {
    parallel_for(args.count, 1,
                 [&](int64_t begin, int64_t end) { fill_range<decltype(zero)>(args, begin, end); });
  });
}

}  // namespace baracuda::cpu
