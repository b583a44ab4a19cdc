// Groupings on the CPU, from ids and from offsets, and back to offsets.
#include "grouping/cpu/plan.h"
#include "grouping/offsets.h"

namespace baracuda::cpu {

void group(Indices ids, int64_t rows, int64_t segments, MutableGrouping out, void* workspace) {
  Workspace parts(workspace);
  const GroupBuffers buffers(parts, rows);
  const auto key_at = [=](int64_t row) { return std::min<uint64_t>(ids[row], segments); };
  const Packing packing = RadixSorter(buffers.radix, key_at).sort(buffers.words, rows);
  parallel_for(rows, 1, [&](int64_t begin, int64_t end) {
    vectorised([=, words = buffers.words] {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t row = packing.position(words[i]);
        out.ids.set(i, packing.exact ? packing.key_if_exact(words[i]) : key_at(row));
        out.rows.set(i, row);
      }
    });
  });
}

void group_offsets(Indices offsets, int64_t rows, int64_t segments, int64_t* ids,
                   MutableGrouping out) {
  const OffsetRows layout(offsets, rows, segments);
  parallel_for(rows, 1, [=](int64_t begin, int64_t end) {
    // Stopping where the next piece starts keeps the ids in order even if the offsets are not.
    const int64_t last = layout.segment_of(end);
    for (int64_t row = begin, segment = layout.segment_of(begin); row < end; ++row) {
      while (segment < last && offsets[segment + 1] <= row) ++segment;
      layout.write(row, segment, ids, out);
    }
  });
}

void find_offsets(Indices sorted_ids, int64_t rows, int64_t segments, MutableIndices offsets) {
  constexpr int64_t kSearchElements = 8;
  parallel_for(segments + 1, kSearchElements, [=](int64_t begin, int64_t end) {
    for (int64_t segment = begin, place = 0; segment < end; ++segment) {
      // Doubling steps make the search cost follow the length of the last segment.
      int64_t step = 1;
      for (; place + step <= rows && sorted_ids[place + step - 1] < segment; step *= 2)
        place += step;
      place = first_place(sorted_ids, place, std::min(place + step - 1, rows), segment);
      offsets.set(segment, place);
    }
  });
}

}  // namespace baracuda::cpu
