// Launchers of fill.
#pragma once

#include "common/matrix.h"
#include "common/target.h"

namespace baracuda {

struct FillArgs {
  void* data;
  int element_size;
  int64_t count;      // never 0
  OffsetMap offsets;  // smallest stride first
  uint64_t bits;      // the element, in the low bytes

  static FillArgs dense(void* data, int element_size, int64_t count, uint64_t bits) {
    FillArgs args{data, element_size, count, {}, bits};
    args.offsets.append(count, 1);
    return args;
  }
};

namespace cpu {
void fill(const FillArgs& args);
}

namespace gpu {
void fill(const Stream& stream, const FillArgs& args);

inline void clear(const Stream& stream, void* data, int64_t bytes) {
  if (bytes > 0) fill(stream, FillArgs::dense(data, 1, bytes, 0));
}
}  // namespace gpu

inline void launch_fill(const Stream& stream, const FillArgs& args) {
  if (!stream.target.cuda) return cpu::fill(args);
  if constexpr (kHasCuda) gpu::fill(stream, args);
}

}  // namespace baracuda
