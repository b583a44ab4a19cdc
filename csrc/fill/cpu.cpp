// fill on the CPU. A task owns a range of elements, and writes it a line of the innermost dim at a
// time.
#include "common/parallel.h"
#include "fill/kernels.h"

namespace baracuda::cpu {

void fill(const FillArgs& args) {
  const int64_t line_length = args.offsets.sizes[0], stride = args.offsets.strides[0];
  switch_bits(args.element_size, [&](auto zero) {
    using Bits = decltype(zero);
    const Bits bits = static_cast<Bits>(args.bits);
    parallel_for(args.count, 1, [&](int64_t begin, int64_t end) {
      vectorised([&] {
        for (int64_t i = begin, count; i < end; i += count) {
          count = std::min(end - i, line_length - i % line_length);
          Bits* line = static_cast<Bits*>(args.data) + args.offsets(i);
          if (stride == 1) {
            std::fill_n(line, count, bits);
          } else {
            for (int64_t k = 0; k < count; ++k) line[k * stride] = bits;
          }
        }
      });
    });
  });
}

}  // namespace baracuda::cpu
