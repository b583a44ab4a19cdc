// Facts about the build, and settings for the whole process. Each family registers its own
// operators.
#include <string>

#include "binding/call.h"

namespace baracuda {
namespace {

Shape build_info() {
  if constexpr (kHasCuda) return gpu::build_info();
  return {0, 0};
}

std::string variant_names() {
  std::string names;
  for (const char* name : kVariantNames) names += (names.empty() ? "" : ",") + std::string(name);
  return names;
}

}  // namespace

STABLE_TORCH_LIBRARY(baracuda, m) {
  m.def("_build_info() -> int[]");
  m.def("_variant_names() -> str");
  m.def("_set_strict_ids(bool strict) -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(baracuda, CompositeExplicitAutograd, m) {
  m.impl("_build_info", TORCH_BOX(&build_info));
  m.impl("_variant_names", TORCH_BOX(&variant_names));
  m.impl("_set_strict_ids", TORCH_BOX(&set_strict_ids));
}

}  // namespace baracuda
