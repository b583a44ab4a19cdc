// What a planner must know of the GPU's sorting network.
#pragma once

namespace baracuda {

struct NetworkTuning {
  // Pairs out of order, for each thread, that a block repairs in place rather than by sorting
  // again.
  static constexpr int kRepairPatience = 4;
};

// The widest access that moves a thread's items whole.
constexpr int chunk_vector_bytes(int items, int element_size) {
  return items * element_size % 16 == 0 ? 16 : 8;
}

// In shared memory each thread's chunk is an odd number of vectors, which spreads threads over
// banks.
constexpr int padded_chunk_bytes(int items, int element_size) {
  const int vector = chunk_vector_bytes(items, element_size);
  return (items * element_size / vector | 1) * vector;
}

}  // namespace baracuda
