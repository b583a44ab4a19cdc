// Sorts several short rows of words at once, a row to each vector lane, with no branch on the data.
#pragma once

#include "primitives/cpu/parallel.h"

namespace baracuda::cpu {

constexpr int kNetworkRows = 8;
constexpr int64_t kMaxNetworkLength = 256;

// Batcher's merge exchange, which takes any length without padding. The rows are `pitch` apart and
// their words are below 2^63.
inline void sort_by_network(uint64_t* words, int64_t rows, int64_t length, int64_t pitch) {
  vectorised([=] {
    constexpr int kLanes = 4, kVectors = kNetworkRows / kLanes;
    using Vector = int64_t __attribute__((vector_size(kLanes * sizeof(int64_t))));
    Vector slots[kMaxNetworkLength][kVectors];
    // Lanes without a row of their own repeat the last one.
    uint64_t* row[kNetworkRows];
    for (int64_t r = 0; r < kNetworkRows; ++r) row[r] = words + std::min(r, rows - 1) * pitch;
    for (int64_t i = 0; i < length; ++i) {
      for (int r = 0; r < kNetworkRows; ++r) slots[i][r / kLanes][r % kLanes] = row[r][i];
    }

    // Orders slots i and i + distance, for each i whose bit `p` equals `phase`.
    const auto exchange = [&](int64_t p, int64_t phase, int64_t distance) {
      for (int64_t j = 0; j + phase + distance < length; j = ((j | p) + 1) & ~p) {
        Vector *low = slots[j + phase], *high = slots[j + phase + distance];
        for (int v = 0; v < kVectors; ++v) {
          const Vector a = low[v], b = high[v], swap = (a ^ b) & (a > b);
          low[v] = a ^ swap;
          high[v] = b ^ swap;
        }
      }
    };
    const int64_t half = (int64_t{1} << ceil_log2(length)) / 2;
    for (int64_t p = half; p > 0; p /= 2) {
      exchange(p, 0, p);
      for (int64_t q = half; q > p; q /= 2) exchange(p, p, q - p);
    }

    for (int64_t i = 0; i < length; ++i) {
      for (int r = 0; r < kNetworkRows; ++r) row[r][i] = slots[i][r / kLanes][r % kLanes];
    }
  });
}

}  // namespace baracuda::cpu
