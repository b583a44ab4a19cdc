// Scratch memory. One routine lays it out, whether to count its bytes or to hand them out.
#pragma once

#include <cstddef>
#include <cstdint>

namespace baracuda {

class Workspace {
 public:
  // Without a buffer it only counts. The buffer may start at any address.
  explicit Workspace(void* buffer = nullptr)
      : base_(round_up(reinterpret_cast<uintptr_t>(buffer))) {}

  template <class T = char>
  T* take(int64_t count) {
    T* part = reinterpret_cast<T*>(base_ + used_);
    used_ += round_up(count * sizeof(T));
    return part;
  }

  size_t bytes() const { return used_ == 0 ? 0 : used_ + kAlignment - 1; }

 private:
  static constexpr size_t kAlignment = 128;
  static size_t round_up(size_t n) { return (n + kAlignment - 1) / kAlignment * kAlignment; }

  uintptr_t base_;
  size_t used_ = 0;
};

// The bytes taken by `Buffers`, a struct whose constructor takes its parts from a Workspace.
template <class Buffers, class... Args>
size_t bytes_for(const Args&... args) {
  Workspace counter;
  Buffers(counter, args...);
  return counter.bytes();
}

}  // namespace baracuda
