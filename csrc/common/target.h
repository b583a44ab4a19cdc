// The device that a problem is planned for and launched on.
#pragma once

#include <cstdint>
#include <vector>

namespace baracuda {

struct Target {
  bool cuda = false;
  int multiprocessors = 0;
  int64_t shared_bytes = 0;  // the most that one block may have
  int64_t l2_bytes = 0;
  bool vector_atomics = false;
  bool overlaps_launches = false;  // see await_earlier_kernels()
};

struct Stream {
  Target target;
  void* handle = nullptr;
  const char* op = "";  // for errors
};

namespace gpu {

Target describe_device(const char* op, int index);

// Fails with the error of an earlier kernel, such as a device assert, that has spoilt the context.
void require_working_context(const char* op);

// The runtime's version, the driver's version, then the architectures compiled in.
std::vector<int64_t> build_info();

}  // namespace gpu
}  // namespace baracuda
