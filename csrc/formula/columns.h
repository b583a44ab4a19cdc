// Sums over all rows, for a formula's shared results and for the switch.
#pragma once

#include "binding/call.h"

namespace baracuda {

// Both are contiguous, and `out` is as large as one row.
void sum_rows(const Call& call, const Operand& rows, const Operand& out);

}  // namespace baracuda
