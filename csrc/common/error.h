// Errors name the operator, the rule and the value. PyTorch raises them as RuntimeError.
#pragma once

#include <sstream>
#include <stdexcept>

namespace baracuda {

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fail(const char* op, const Parts&... parts) {
  std::ostringstream message;
  message << "baracuda." << op << ": ";
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

// A sound request that no kernel serves. Plans raise UnsupportedError when they see this prefix.
template <class... Parts>
[[noreturn]] void fail_unsupported(const char* op, const Parts&... parts) {
  fail(op, "unsupported: ", parts...);
}

}  // namespace baracuda
