// What a planner must know of the GPU's sorting network.
#pragma once

namespace baracuda {

struct NetworkTuning {
  // Pairs out of order, for each thread, that a block repairs in place rather than by sorting
  // again.
  static constexpr int kRepairPatience = 4;
};

// In shared memory a thread's items are followed by 16 spare bytes, which spreads threads over
// banks.
constexpr int padded_chunk_bytes(int items, int element_size) {
  return items * element_size + (items * element_size > 16 ? 16 : 0);
}

}  // namespace baracuda
