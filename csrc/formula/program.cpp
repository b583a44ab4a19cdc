// Reads a formula's text, which may come from a file, and so trusts none of it.
#include "formula/program.h"

#include <algorithm>
#include <charconv>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "common/error.h"

namespace baracuda {
namespace {

constexpr int kFormatVersion = 1;
constexpr size_t kMaxCachedPrograms = 4096;

#define BARACUDA_STEP_NAME(name, arity, value) #name,
#define BARACUDA_STEP_ARITY(name, arity, value) arity,
constexpr const char* kStepNames[] = {BARACUDA_STEPS(BARACUDA_STEP_NAME)};
constexpr int kArities[] = {BARACUDA_STEPS(BARACUDA_STEP_ARITY)};
constexpr const char* kPlaceNames[] = {"source", "target", "edge", "shared"};
constexpr const char* kReduceNames[] = {"sum", "mean", "max", "min"};
constexpr const char* kDTypeNames[] = {"float16", "bfloat16", "float32", "float64"};

class Reader {
 public:
  Reader(const char* op, std::string_view text) : op_(op), rest_(text) {}

  template <class... Rule>
  void require(bool holds, const Rule&... rule) const {
    if (!holds) fail(op_, "malformed formula: expected ", rule..., ", got '", last_, "'");
  }

  bool is_done() const { return rest_.empty(); }

  std::string_view word() {
    last_ = rest_.substr(0, rest_.find(' '));
    rest_.remove_prefix(std::min(last_.size() + 1, rest_.size()));
    return last_;
  }

  // Takes the next word if it is this one.
  bool accept(std::string_view wanted) {
    if (rest_.substr(0, rest_.find(' ')) != wanted) return false;
    word();
    return true;
  }

  int64_t integer(const char* what) {
    const std::string_view digits = word();
    int64_t value = 0;
    const auto read = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    require(read.ec == std::errc{} && read.ptr == digits.data() + digits.size(), what);
    return value;
  }

  int earlier_value(const Program& program) {
    const int64_t value = integer("an earlier value");
    require(in_range(value, program.values.size()), "an earlier value");
    return value;
  }

  template <class Enum, size_t kCount>
  Enum one_of(const char* const (&names)[kCount], const char* what) {
    const auto found = std::find(names, names + kCount, word());
    require(found != names + kCount, what);
    return static_cast<Enum>(found - names);
  }

 private:
  const char* op_;
  std::string_view rest_, last_;
};

Program::Value read_value(Reader& reader, const Program& program) {
  Program::Value value;
  if (reader.accept("number")) {
    value.number = bit_cast<double>(reader.integer("the bits of a number"));
    return value;
  }
  value.step = reader.one_of<Step>(kStepNames, "a step");
  value.arity = kArities[static_cast<int>(value.step)];
  for (int i = 0; i < value.arity; ++i) value.arguments[i] = reader.earlier_value(program);
  reader.require(!has_setting(value.step) || program.is_number(value.arguments[1]),
                 "a number as the step's setting");
  return value;
}

Program::Result read_result(Reader& reader, const Program& program) {
  Program::Result result;
  result.value = reader.earlier_value(program);
  result.place = reader.one_of<Place>(kPlaceNames, "a place");
  reader.require(result.place != Place::kSource, "a result at the target, the edge or shared");
  result.reduce = reader.one_of<Reduce>(kReduceNames, "a reduction");
  reader.require(result.reduce == Reduce::kSum || result.place == Place::kTarget, "a sum");
  reader.accept("zero_ties");  // only derivatives heed these two
  reader.accept("kept");
  result.dtype = reader.one_of<DType>(kDTypeNames, "a dtype");
  const std::string_view dims = reader.word();
  reader.require(
      dims == "*" || (dims.find('.') == 0 && dims.find_first_not_of("k1", 1) == dims.npos),
      "a row's dims");
  reader.require(dims == "*" || !is_extreme(result.reduce), "an extremum of whole rows");
  result.is_whole = dims == "*";
  result.dims = dims.substr(1);
  return result;
}

int most_held(const Program& program) {
  bool held[kMaxValues] = {};
  int count = 0, most = 0;
  for (int v = program.values.size() - 1; v >= 0; --v) {
    const Program::Value& value = program.values[v];
    count -= held[v];
    for (int i = 0; i < value.arity; ++i) {
      const int argument = value.arguments[i];
      if (program.values[argument].arity > 0) count += !std::exchange(held[argument], true);
    }
    most = std::max(most, count);
  }
  return program.operand_count() + most;
}

Program read_program(const char* op, std::string_view text) {
  Reader reader(op, text);
  const int64_t version = reader.integer("a format version");
  if (version != kFormatVersion) {
    fail(op, "this release reads formulas of format version ", kFormatVersion, ", got ", version);
  }
  Program program;
  program.precision = accumulator_of(reader.one_of<DType>(kDTypeNames, "a dtype"));
  while (!reader.accept("|")) {
    program.places.push_back(reader.one_of<Place>(kPlaceNames, "a place"));
    reader.require(program.places.size() <= kMaxOperands, "at most ", kMaxOperands, " operands");
  }
  program.values.resize(program.places.size());
  while (!reader.accept("|")) {
    program.values.push_back(read_value(reader, program));
    reader.require(program.values.size() <= kMaxValues, "at most ", kMaxValues, " values");
  }
  reader.require(most_held(program) <= kMaxHeld, "at most ", kMaxHeld, " values held at once");
  do {
    program.results.push_back(read_result(reader, program));
    reader.require(program.results.size() <= kMaxResults, "at most ", kMaxResults, " results");
  } while (!reader.is_done());
  return program;
}

}  // namespace

const Program& parse_program(const char* op, const std::string& text) {
  thread_local std::unordered_map<std::string, Program> known;
  if (const auto found = known.find(text); found != known.end()) return found->second;
  if (known.size() == kMaxCachedPrograms) known.clear();
  return known.emplace(text, read_program(op, text)).first->second;
}

}  // namespace baracuda
