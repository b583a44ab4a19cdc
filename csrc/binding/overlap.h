// Whether strided tensors share memory. The answers are exact, so that interleaved slices of one
// buffer are accepted; a layout too tangled to settle quickly counts as overlapping.
#pragma once

#include "binding/operand.h"

namespace baracuda {

bool overlaps_itself(const Operand& x);
bool overlap(const Operand& a, const Operand& b);

}  // namespace baracuda
