// Groupings on the CPU, from ids and from offsets.
#include "primitives/cpu/radix.h"
#include "segment/kernels.h"

namespace baracuda::cpu {
namespace {

struct GroupBuffers {
  GroupBuffers(Workspace& workspace, int64_t rows)
      : words(workspace.take<uint64_t>(rows)), radix(workspace, rows, true) {}

  uint64_t* words;
  RadixScratch radix;
};

}  // namespace

size_t group_workspace(int64_t rows, int64_t) { return bytes_for<GroupBuffers>(rows); }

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

void ids_from_offsets(Indices offsets, int64_t segments, int64_t rows, int64_t* ids) {
  parallel_for(rows, 1, [&](int64_t begin, int64_t end) {
    // The number of offsets up to the row. It only grows, whatever the offsets hold.
    int64_t passed = segment_of_row(offsets, segments, begin) + 1;
    for (int64_t row = begin; row < end; ++row) {
      while (passed <= segments && offsets[passed] <= row) ++passed;
      ids[row] = passed <= segments ? passed - 1 : -1;
    }
  });
}

}  // namespace baracuda::cpu
