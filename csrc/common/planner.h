// The one planner. A family lists the plans that can solve a problem, fastest first, and choose()
// takes the first that meets the caller's preference.
#pragma once

#include <array>

#include "common/error.h"
#include "common/target.h"
#include "common/workspace.h"

namespace baracuda {

enum class Variant {
  kThreaded,  // only ever a preference: whichever variant the CPU takes
  kNetwork,
  kRadix,
  kStaged,
  kDirect,
  kAtomic,
  kGrouped,
  kBucketed,
  kMerge,
  kSwept,
  kWarp,
  kSampled,
  kCompacted,
  kSorted,
  kExact,
  kAny
};
constexpr const char* kVariantNames[] = {"threaded", "network", "radix",     "staged", "direct",
                                         "atomic",   "grouped", "bucketed",  "merge",  "swept",
                                         "warp",     "sampled", "compacted", "sorted", "exact"};
constexpr int kVariantCount = sizeof(kVariantNames) / sizeof(*kVariantNames);

inline const char* name_of(Variant variant) { return kVariantNames[static_cast<int>(variant)]; }

struct Plan {
  Variant variant = Variant::kDirect;
  size_t workspace_bytes = 0;
  bool deterministic = true;
};

struct Preference {
  bool deterministic = false;
  size_t max_workspace_bytes = SIZE_MAX;
  Variant variant = Variant::kAny;
};

class Candidates {
 public:
  Candidates() = default;
  Candidates(const Plan& only) { add(only); }
  Candidates(const Plan& first, const Plan& second) : plans_{{first, second}}, count_(2) {}

  void add(const Plan& plan) { plans_.at(count_++) = plan; }
  const Plan* begin() const { return plans_.data(); }
  const Plan* end() const { return begin() + count_; }

 private:
  std::array<Plan, kVariantCount> plans_;  // a family offers each variant once at most
  int count_ = 0;
};

// For a problem that one kernel serves, without workspace.
inline Candidates only_plan() { return Plan{Variant::kDirect}; }

inline Plan choose(const char* op, const Candidates& candidates, const Preference& wanted = {}) {
  const auto objection = [&](const Plan& plan) -> const char* {
    if (wanted.variant != Variant::kAny && plan.variant != wanted.variant)
      return "is not the variant asked for";
    if (wanted.deterministic && !plan.deterministic) return "is not deterministic";
    if (plan.workspace_bytes > wanted.max_workspace_bytes) {
      return "needs more than max_workspace_bytes";
    }
    return nullptr;
  };
  for (const Plan& plan : candidates) {
    if (!objection(plan)) return plan;
  }
  std::ostringstream reasons;
  if (wanted.variant != Variant::kAny) reasons << ", variant=" << name_of(wanted.variant);
  if (wanted.max_workspace_bytes != SIZE_MAX) {
    reasons << ", max_workspace_bytes=" << wanted.max_workspace_bytes;
  }
  for (const Plan& plan : candidates) {
    reasons << "; " << name_of(plan.variant) << " (" << plan.workspace_bytes
            << " bytes of workspace) " << objection(plan);
  }
  fail_unsupported(op, "no kernel for this problem meets the preference deterministic=",
                   wanted.deterministic ? "True" : "False", reasons.str());
}

}  // namespace baracuda
