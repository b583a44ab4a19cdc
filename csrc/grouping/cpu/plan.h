// The workspace for grouping on the CPU.
#pragma once

#include "primitives/cpu/radix.h"

namespace baracuda::cpu {

struct GroupBuffers {
  GroupBuffers(Workspace& workspace, int64_t rows)
      : words(workspace.take<uint64_t>(rows)), radix(workspace, rows, true) {}

  uint64_t* words;
  RadixScratch radix;
};

}  // namespace baracuda::cpu
