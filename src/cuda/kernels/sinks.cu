#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"
#include "ops/sinks.h"

namespace kiln::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kHeadLanes = 8;  // The threads that share one head of one token.

struct Heads {
  Heads(const Tensor& y, const Tensor& lse)
      : tokens(y.rows()),
        heads(lse.shape()[1]),
        seq(lse.cols()),
        size(static_cast<int>(y.cols() / heads)) {}

  [[nodiscard]] Grid grid() const {
    return {ceil_div(tokens * heads * kHeadLanes, kThreads), kThreads};
  }

  // These are for the thread's own head. The threads beyond the last repeat it.
  [[nodiscard]] __device__ bool exists() const {
    return thread_index() / kHeadLanes < tokens * heads;
  }
  [[nodiscard]] __device__ int64_t index() const {
    return min(thread_index() / kHeadLanes, tokens * heads - 1);
  }
  [[nodiscard]] __device__ int64_t head() const { return index() % heads; }
  [[nodiscard]] __device__ int64_t token() const { return index() / heads; }
  [[nodiscard]] __device__ int64_t in_lse() const {
    return (token() / seq * heads + head()) * seq + token() % seq;
  }
  __device__ static int lane() { return static_cast<int>(threadIdx.x % kHeadLanes); }

  int64_t tokens, heads, seq;
  int size;
};

template <class T, int W>
__global__ void __launch_bounds__(kThreads)
    add_kernel(Heads h, T* y, float* lse, const float* sinks) {
  const float before = lse[h.in_lse()];
  const float sink = sinks[h.head()];
  __syncwarp();  // All lanes have read what one of them replaces.
  if (!h.exists()) return;
  if (Heads::lane() == 0)
    lse[h.in_lse()] = fmaxf(before, sink) + log1pf(expf(-fabsf(before - sink)));
  const float share = 1 / (1 + expf(sink - before));
  for (int col = Heads::lane() * W; col < h.size; col += kHeadLanes * W) {
    Floats<W> values = Pack<T, W>::load(y + h.index() * h.size + col).floats();
#pragma unroll
    for (float& value : values.at) value *= share;
    Pack<T, W>::of(values).store(y + h.index() * h.size + col);
  }
}

/// `terms` is (heads, tokens).
template <class T, int W>
__global__ void __launch_bounds__(kThreads)
    terms_kernel(Heads h, float* terms, const T* dy, const T* y, const float* lse,
                 const float* sinks) {
  float sum = 0;
  for (int col = Heads::lane() * W; col < h.size; col += kHeadLanes * W) {
    const auto d = Pack<T, W>::load(dy + h.index() * h.size + col);
    const auto values = Pack<T, W>::load(y + h.index() * h.size + col);
#pragma unroll
    for (int i = 0; i < W; ++i) sum += d[i] * values[i];
  }
  sum = warp_reduce<Add, kHeadLanes>(sum);
  if (h.exists() && Heads::lane() == 0)
    terms[h.head() * h.tokens + h.token()] = -expf(sinks[h.head()] - lse[h.in_lse()]) * sum;
}

/// A block for each head.
__global__ void __launch_bounds__(kThreads)
    sum_terms_kernel(GradRef dsinks, const float* terms, int64_t tokens) {
  float sum = 0;
#pragma unroll 8
  for (int64_t token = threadIdx.x; token < tokens; token += kThreads)
    sum += terms[blockIdx.x * tokens + token];
  sum = block_reduce<Add>(sum);
  if (threadIdx.x == 0) dsinks.put(blockIdx.x, sum);
}

bool has_packed_heads(const Heads& h, const Tensor& y, const Tensor& dy = {}) {
  return rows_are_packed(y.reshape({h.tokens * h.heads, h.size}), dy);
}

bool add_sinks(Launch& launch, const AddSinks& op) {
  const Heads h(op.y, op.lse);
  dispatch_width(op.y.dtype(), has_packed_heads(h, op.y), [&]<class T, int W>(T, Constant<W>) {
    launch(add_kernel<T, W>, h.grid(), h, op.y.as<T>(), op.lse.as<float>(), op.sinks.as<float>());
  });
  return true;
}

bool sinks_backward(Launch& launch, const SinksBackward& op) {
  const Heads h(op.y, op.lse);
  auto* terms = launch.scratch<float>(op.lse.size());
  dispatch_width(op.y.dtype(), has_packed_heads(h, op.y, op.dy),
                 [&]<class T, int W>(T, Constant<W>) {
                   launch(terms_kernel<T, W>, h.grid(), h, terms, op.dy.as<T>(), op.y.as<T>(),
                          op.lse.as<float>(), op.sinks.as<float>());
                 });
  launch(sum_terms_kernel, {h.heads, kThreads}, GradRef::of(op.dsinks, op.accumulate), terms,
         h.tokens);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric,
                 {variant("packed", add_sinks), variant("packed", sinks_backward, {"accumulate"})});
});

}  // namespace
}  // namespace kiln::cuda
