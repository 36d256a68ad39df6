#include "cuda/kernels/pack.cuh"
#include "ops/rope.h"

namespace kiln::cuda {
namespace {

/// A thread's sines and cosines serve this many heads, which repays the cost of computing them.
constexpr int kHeadsPerThread = 4;

struct Problem {
  const int32_t* positions;
  const float* frequencies;
  int64_t tokens, stride;
  int seq, heads, half;  ///< `heads` counts those of the queries and the keys.
  int head_size, head_groups;
  float cosine_factor, sine_factor;
};

/// A thread has a pack from each half of what turns in a head, for a group of heads of one token.
template <class T, int W>
__global__ void __launch_bounds__(1024) rope_kernel(Problem p, T* qkv) {
  await_previous_kernel();
  using P = Pack<T, W>;
  const int packs = p.half / W;
  const int64_t token = thread_index() / (packs * p.head_groups);
  if (token >= p.tokens) return;
  const auto in_token = static_cast<int>(thread_index() - token * (packs * p.head_groups));
  const int column = in_token % packs * W;
  const auto position =
      static_cast<float>(p.positions != nullptr ? p.positions[token] : token % p.seq);
  Floats<W> cosine;
  Floats<W> sine;
#pragma unroll
  for (int i = 0; i < W; ++i) {
    sincosf(position * p.frequencies[column + i], &sine[i], &cosine[i]);
    cosine[i] *= p.cosine_factor;
    sine[i] *= p.sine_factor;
  }
  for (int head = in_token / packs; head < p.heads; head += p.head_groups) {
    T* first = qkv + token * p.stride + head * p.head_size + column;
    const P a = P::load(first);
    const P b = P::load(first + p.half);
    Floats<W> low;
    Floats<W> high;
#pragma unroll
    for (int i = 0; i < W; ++i) {
      low[i] = a[i] * cosine[i] - b[i] * sine[i];
      high[i] = b[i] * cosine[i] + a[i] * sine[i];
    }
    P::of(low).store(first);
    P::of(high).store(first + p.half);
  }
}

bool rope(Launch& launch, const Rope& op) {
  const auto heads = static_cast<int>(op.shape.heads + op.shape.kv_heads);
  // When decoding there are few tokens, and waiting for one head after another would take longest.
  const int64_t per_thread = op.qkv.shape()[1] == 1 ? 1 : kHeadsPerThread;
  const Problem p{.positions = op.positions.as<int32_t>(),
                  .frequencies = op.frequencies.as<float>(),
                  .tokens = op.qkv.rows(),
                  .stride = op.qkv.cols(),
                  .seq = static_cast<int>(op.qkv.shape()[1]),
                  .heads = heads,
                  .half = static_cast<int>(op.pairs()),
                  .head_size = static_cast<int>(op.shape.head_size),
                  .head_groups = static_cast<int>(ceil_div(heads, per_thread)),
                  .cosine_factor = op.factor,
                  .sine_factor = op.inverse ? -op.factor : op.factor};
  const int64_t bytes = size_of(op.qkv.dtype());
  const bool packed =
      p.half * bytes % 16 == 0 && p.head_size * bytes % 16 == 0 && all_aligned(op.qkv);
  const int threads = launch.block_size(256);
  dispatch_width(op.qkv.dtype(), packed, [&]<class T, int W>(T, Constant<W>) {
    launch(rope_kernel<T, W>,
           {ceil_div(p.tokens * p.head_groups * (p.half / W), threads), threads, 0, Start::kEarly},
           p, op.qkv.as<T>());
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kGeneric,
      {variant("packed", rope,
               {"heads", "kv_heads", "head_size", "positions", "factor", "inverse", "unturned"})});
});

}  // namespace
}  // namespace kiln::cuda
