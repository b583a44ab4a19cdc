// Brings rows and weights into the form that the walking kernels read.
#include "graph/cuda/staging.cuh"

namespace baracuda::gpu {
namespace {

template <class Bits>
__global__ void pad(Rows rows, int64_t count, int64_t heads, int64_t width, int64_t padded_width,
                    char* out, int64_t out_row_bytes) {
  await_earlier_kernels();
  // A thread writes 8 bytes, which divide every padded head.
  constexpr int kStep = 8 / sizeof(Bits);
  const int64_t first = global_thread() * kStep, run = first / padded_width, row = run / heads;
  if (row >= count) return;
  const int64_t column = first - run * padded_width;
  const Bits* head = rows.row<Bits>(row) + (run - row * heads) * width;
  uint64_t packed = 0;
#pragma unroll
  for (int i = 0; i < kStep; ++i) {
    if (column + i < width) packed |= uint64_t{head[column + i]} << (i * 8 * sizeof(Bits));
  }
  const int64_t within = first - row * heads * padded_width;
  *reinterpret_cast<uint64_t*>(out + row * out_row_bytes + within * sizeof(Bits)) = packed;
}

template <class W>
__global__ void stage(Adjacency graph, const W* weights, int64_t heads, bool by_head,
                      bool only_if_reordered, Accumulator<W>* out) {
  await_earlier_kernels();
  if (only_if_reordered && !graph.reordered[0]) return;
  move_heads(
      graph, 0, heads,
      [&](int64_t, int64_t edge, int64_t head) { return weights[edge * heads + head]; },
      [&](int64_t place, int64_t, int64_t head, W weight) {
        out[by_head ? head * graph.edge_count + place : place * heads + head] =
            static_cast<Accumulator<W>>(weight);
      });
}

}  // namespace

void pad_heads(const Stream& stream, Rows rows, int element_size, int64_t count, int64_t heads,
               int64_t width, int64_t padded_width, void* out, int64_t out_row_bytes) {
  switch_bits(element_size, [&](auto zero) {
    using Bits = decltype(zero);
    launch_threads(stream, pad<Bits>, count * heads * padded_width * element_size / 8, rows, count,
                   heads, width, padded_width, static_cast<char*>(out), out_row_bytes);
  });
}

void stage_weights(const Stream& stream, const AggregateProblem& p, const AggregateArgs& args,
                   void* staged) {
  switch_float(p.weight_dtype, [&](auto zero) {
    using W = decltype(zero);
    launch(stream, stage<W>, moving_blocks(stream, p.size.edges * p.heads), kBlockThreads, 0,
           args.graph, args.weights.row<W>(0), p.heads, shares_weights(p),
           reads_weights_in_place(p), static_cast<Accumulator<W>*>(staged));
  });
}

}  // namespace baracuda::gpu
