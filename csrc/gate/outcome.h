// What a handler makes of a call: its result, or the reason that it stays with PyTorch.
#pragma once

#include <ATen/core/Tensor.h>

namespace baracuda::gate {

using at::Tensor;
using Pair = std::tuple<Tensor, Tensor>;  // values and their positions

enum Reason {
  kNone,
  kTooSmall,
  kSuchRows,
  kOtherTensors,
  kManyDims,
  kNoKernels,
  kDType,
  kRefused,
  kNotRows,
  kNotContiguous,
  kNoSum,
  kAlpha,
  kOverlap,
  kOut,
  kByFrequency,
  kTheirOrder,
  kRanks,
  kRanksOnGpu,
  kSavedTensorHooks,
  kMoreMemory,
  kOutOfMemory,
  kReasonCount,
  kUncounted  // and so not in the report
};

// As the report words them.
constexpr const char* kReasonTexts[] = {"",
                                        "too small",
                                        "no faster on such rows",
                                        "sparse, or on other or mixed devices",
                                        "named dims, or very many",
                                        "this build has no kernels for that GPU",
                                        "dtype",
                                        "arguments that PyTorch refuses",
                                        "not whole rows by one list of ids",
                                        "not contiguous",
                                        "not a sum of floats",
                                        "alpha",
                                        "may overlap",
                                        "out=",
                                        "scale_grad_by_freq",
                                        "PyTorch's order of ties",
                                        "many ranks, or ranks with a gradient",
                                        "ranks that only the GPU can check",
                                        "hooks on saved tensors",
                                        "would take more memory",
                                        "out of memory"};
static_assert(std::size(kReasonTexts) == kReasonCount);

template <class Result>
struct Outcome {
  Outcome(Reason reason) : reason(reason) {}
  Outcome(Result result) : result(std::move(result)) {}

  Reason reason = kNone;
  Result result;
};

}  // namespace baracuda::gate
