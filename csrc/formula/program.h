// A formula as the operator takes it. _messages/program.py writes the text, and describes it.
#pragma once

#include <string>
#include <vector>

#include "formula/steps.h"

namespace baracuda {

// Python cuts a formula to fit these. A value is "held" from its step until the last that reads it,
// and an operand throughout.
constexpr int kMaxOperands = 12, kMaxResults = 4, kMaxValues = 128, kMaxHeld = 20;

enum class Place : uint8_t { kSource, kTarget, kEdge, kShared };
enum class Reduce : uint8_t { kSum, kMean, kMax, kMin };

BARACUDA_INLINE constexpr bool is_extreme(Reduce reduce) { return reduce >= Reduce::kMax; }

struct Program {
  // The first values are the operands. Each other is a number, or a step on earlier values.
  struct Value {
    int arity = 0;
    Step step = {};
    int arguments[2] = {};
    double number = 0;
  };

  struct Result {
    int value;
    Place place;
    Reduce reduce;
    DType dtype;
    // Unless it has the whole row, a letter for each of the last dims: 'k' keeps it, and '1' sums
    // it to size 1. The dims before those are summed away.
    bool is_whole;
    std::string dims;
  };

  DType precision;  // the least type to compute in
  std::vector<Place> places;
  std::vector<Value> values;
  std::vector<Result> results;

  int operand_count() const { return places.size(); }
  bool is_number(int value) const { return value >= operand_count() && values[value].arity == 0; }
};

// Refuses a malformed text. The result lasts until this thread's next call.
const Program& parse_program(const char* op, const std::string& text);

}  // namespace baracuda
