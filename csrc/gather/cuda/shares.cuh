// The part of the mean's backward that is compiled apart from the plain gather.
#pragma once

#include "primitives/cuda/row_gather.cuh"

namespace baracuda::gpu {

// Gathers rows of `table`, each divided by its count.
void gather_shares(const Stream& stream, const GatherParams& params, const Matrix& table,
                   Indices counts);

}  // namespace baracuda::gpu
