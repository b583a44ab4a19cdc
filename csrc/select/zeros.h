// PyTorch's top-k on a GPU ranks 0.0 above -0.0 while it selects, and ties them while it sorts. So
// it differs from ours only in a row whose last pick is a zero. There the zeros of the better sign
// come first, then the others, each in the order of their positions.
#pragma once

#include "select/kernels.h"

namespace baracuda {

// A warp takes one tile of a row. The tiles of a long row first count their zeros of each sign.
struct ZeroTiles {
  ZeroTiles(Workspace& workspace, const Lines& lines)
      : length(std::max(ceil_div(lines.length, kMostInRow), kMinLength)),
        in_row(ceil_div(lines.length, length)),
        counts(workspace.take<uint32_t>(in_row > 1 ? 2 * lines.rows() * in_row : 0)) {}

  static constexpr int64_t kMinLength = 2048, kMostInRow = 2048;

  int64_t length, in_row;
  uint32_t* counts;  // [rows, 2, in_row], the better sign first
};

namespace gpu {
// Turns our sorted top-k of floats, in `args.out`, into PyTorch's.
void rank_zeros_by_sign(const Stream& stream, const Lines& lines, const SelectArgs& args,
                        void* workspace);
}  // namespace gpu

}  // namespace baracuda
