#include <algorithm>

#include "common/launch.cuh"
#include "primitives/reducers.h"
#include "trace/kernels.h"

namespace baracuda::gpu {
namespace {

constexpr int kMaxGroup = 1024;
constexpr int kLoadsInFlight = 4;

// A group of 2^log_group threads owns a diagonal and sums it in a fixed tree.
template <class T>
__global__ __launch_bounds__(kMaxGroup) void sum_diagonals(const __grid_constant__ TraceArgs args,
                                                           int log_group) {
  await_earlier_kernels();
  using A = Accumulator<TraceOf<T>>;
  __shared__ A partial[kMaxGroup];
  const int group = 1 << log_group, member = threadIdx.x & (group - 1);
  const int64_t matrix = global_thread() >> log_group;
  A sum = 0;
  if (matrix < args.batch) {
    const T* diagonal = args.diagonals.column<const T>(matrix);
#pragma unroll kLoadsInFlight
    for (int64_t i = member; i < args.length; i += group) {
      sum = add(sum, static_cast<A>(diagonal[i * args.diagonals.row_stride]));
    }
  }
  for (int half = group / 2; half > 0; half /= 2) {
    if (member >= half && member < 2 * half) partial[threadIdx.x] = sum;
    __syncthreads();
    if (member < half) sum = add(sum, partial[threadIdx.x + half]);
  }
  if (member == 0 && matrix < args.batch) {
    static_cast<TraceOf<T>*>(args.out)[matrix] = static_cast<TraceOf<T>>(sum);
  }
}

template <class Bits>
__global__ void write_diagonals(DiagonalArgs args, int64_t length) {
  await_earlier_kernels();
  const int64_t matrix = global_thread() / length, i = global_thread() % length;
  if (matrix >= args.batch) return;
  static_cast<Bits*>(args.out)[(matrix * args.rows + i) * args.columns + i] =
      static_cast<const Bits*>(args.grad)[matrix];
}

}  // namespace

void trace(const Stream& stream, const TraceArgs& args) {
  const int log_group =
      ceil_log2(std::min<int64_t>(ceil_div(args.length, kLoadsInFlight), kMaxGroup));
  const int threads = std::max(1 << log_group, kBlockThreads);
  switch_number(args.diagonals.dtype, [&](auto zero) {
    launch(stream, sum_diagonals<decltype(zero)>, ceil_div(args.batch << log_group, threads),
           threads, 0, args, log_group);
  });
}

void fill_diagonals(const Stream& stream, const DiagonalArgs& args) {
  const int64_t length = std::min(args.rows, args.columns);
  switch_bits(args.element_size, [&](auto zero) {
    launch_threads(stream, write_diagonals<decltype(zero)>, args.batch * length, args, length);
  });
}

}  // namespace baracuda::gpu
