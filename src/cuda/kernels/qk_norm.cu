#include "cuda/kernels/bias_grad.cuh"
#include "cuda/kernels/qk_norm_across_heads.cuh"
#include "cuda/kernels/reduce.cuh"
#include "ops/qk_norm.h"

namespace kiln::cuda {
namespace {

constexpr int kLanes = 8;  // The threads that share a head.

template <class T>
struct Problem {
  template <class TypedOp>
  explicit Problem(const TypedOp& op)
      : x(op.qkv.template as<T>()),
        q_weight(op.q_weight.template as<float>()),
        k_weight(op.k_weight.template as<float>()),
        rstd(op.rstd.template as<float>()),
        tokens(op.qkv.rows()),
        queries(static_cast<int>(op.shape.heads)),
        normed(static_cast<int>(op.shape.heads + op.shape.kv_heads)),
        all(static_cast<int>(op.shape.heads + 2 * op.shape.kv_heads)),
        size(static_cast<int>(op.shape.head_size)) {}

  const T* x;
  const float *q_weight, *k_weight;
  float* rstd;
  int64_t tokens;
  int queries, normed, all;  ///< Where the query heads, the key heads and the value heads end.
  int size;
};

/// The head that a thread works on. Threads past the last one stay for the shuffles, with no packs.
template <int W>
struct Head {
  template <class T>
  __device__ explicit Head(const Problem<T>& p) {
    const int64_t index = thread_index() / kLanes;
    const int64_t token = index / p.all;
    const auto head = static_cast<int>(index - token * p.all);
    first = index * p.size;
    size = token < p.tokens ? p.size : 0;
    weight = head < p.queries ? p.q_weight : p.k_weight;
    rstd = size > 0 && head < p.normed ? p.rstd + token * p.normed + head : nullptr;
  }

  template <class Body>
  __device__ void for_packs(const Body& body) const {
    for (int c = static_cast<int>(threadIdx.x % kLanes) * W; c < size; c += kLanes * W) body(c);
  }

  int64_t first;
  int size;
  const float* weight;
  float* rstd;  ///< Null for a value head, which is only copied.
};

template <class T, int W>
__global__ void __launch_bounds__(1024) forward_kernel(Problem<T> p, T* y, float epsilon) {
  release_next_kernel_if_small();
  await_previous_kernel();
  const Head<W> head(p);
  float squares = 0;
  head.for_packs([&](int c) {
    const auto x = Pack<T, W>::load(p.x + head.first + c);
#pragma unroll
    for (int i = 0; i < W; ++i) squares += x[i] * x[i];
  });
  const float rstd =
      rsqrtf(warp_reduce<Add, kLanes>(squares) / static_cast<float>(p.size) + epsilon);
  head.for_packs([&](int c) {
    Floats<W> x = Pack<T, W>::load(p.x + head.first + c).floats();
    const auto weight = Pack<float, W>::load(head.weight + c);
#pragma unroll
    for (int i = 0; i < W; ++i) x[i] *= head.rstd != nullptr ? rstd * weight[i] : 1;
    Pack<T, W>::of(x).store(y + head.first + c);
  });
  if (head.rstd != nullptr && threadIdx.x % kLanes == 0) *head.rstd = rstd;
}

/// With g = dy · weight: dx = rstd · (g − x · rstd² · mean(g · x)).
template <class T, int W>
__global__ void __launch_bounds__(1024) backward_kernel(Problem<T> p, const T* dy, T* dx) {
  await_previous_kernel();
  const Head<W> head(p);
  float gx = 0;
  head.for_packs([&](int c) {
    const auto x = Pack<T, W>::load(p.x + head.first + c);
    const auto d = Pack<T, W>::load(dy + head.first + c);
    const auto weight = Pack<float, W>::load(head.weight + c);
#pragma unroll
    for (int i = 0; i < W; ++i) gx += d[i] * weight[i] * x[i];
  });
  const float rstd = head.rstd != nullptr ? *head.rstd : 0;
  const float slope = rstd * rstd * warp_reduce<Add, kLanes>(gx) / static_cast<float>(p.size);
  head.for_packs([&](int c) {
    const auto x = Pack<T, W>::load(p.x + head.first + c);
    Floats<W> d = Pack<T, W>::load(dy + head.first + c).floats();
    const auto weight = Pack<float, W>::load(head.weight + c);
#pragma unroll
    for (int i = 0; i < W; ++i)
      d[i] = head.rstd != nullptr ? rstd * (d[i] * weight[i] - x[i] * slope) : d[i];
    Pack<T, W>::of(d).store(dx + head.first + c);
  });
}

/// A thread for each pack of each partial row, which takes every `sums.count`-th token.
template <class T, int W>
__global__ void __launch_bounds__(1024)
    weights_kernel(Problem<T> p, const T* dy, PartialSums sums) {
  const int64_t part = thread_index() / (p.size / W);
  const auto c = static_cast<int>(thread_index() % (p.size / W)) * W;
  if (part >= sums.count) return;
  const auto sum_heads = [&](int first, int end, float* to) {
    Floats<W> sum{};
    for (int64_t token = part; token < p.tokens; token += sums.count) {
#pragma unroll 4
      for (int head = first; head < end; ++head) {
        const int64_t at = (token * p.all + head) * p.size + c;
        const auto x = Pack<T, W>::load(p.x + at);
        const auto d = Pack<T, W>::load(dy + at);
        const float rstd = p.rstd[token * p.normed + head];
#pragma unroll
        for (int i = 0; i < W; ++i) sum[i] += d[i] * x[i] * rstd;
      }
    }
    Pack<float, W>::of(sum).store(to + c);
  };
  sum_heads(0, p.queries, sums.row(part, 0));
  sum_heads(p.queries, p.normed, sums.row(part, 1));
}

Grid grid_for(const Launch& launch, const Tensor& qkv, const AttentionShape& shape) {
  const int threads = launch.block_size(256);
  return {ceil_div(qkv.size() / shape.head_size * kLanes, threads), threads, 0, Start::kEarly};
}

template <class TypedOp, class... Tensors>
bool is_packed(const TypedOp& op, const Tensors&... others) {
  return op.shape.head_size * size_of(op.qkv.dtype()) % 16 == 0 &&
         all_aligned(op.qkv, op.q_weight, op.k_weight, others...);
}

bool forward(Launch& launch, const QkNorm& op) {
  dispatch_width(op.qkv.dtype(), is_packed(op, op.y), [&]<class T, int W>(T, Constant<W>) {
    launch(forward_kernel<T, W>, grid_for(launch, op.qkv, op.shape), Problem<T>(op), op.y.as<T>(),
           op.epsilon);
  });
  return true;
}

bool backward(Launch& launch, const QkNormBackward& op) {
  constexpr int64_t kMostParts = 4096;
  dispatch_width(
      op.qkv.dtype(), is_packed(op, op.dy, op.dqkv), [&]<class T, int W>(T, Constant<W>) {
        const Grid grid = grid_for(launch, op.qkv, op.shape);
        launch(backward_kernel<T, W>, grid, Problem<T>(op), op.dy.as<T>(), op.dqkv.as<T>());
        if (!op.dq_weight && !op.dk_weight) return;
        const PartialSums sums =
            make_partial_sums(launch, std::min(op.qkv.rows(), kMostParts), op.shape.head_size,
                              {op.dq_weight, op.dk_weight}, op.accumulate);
        launch(weights_kernel<T, W>,
               {ceil_div(sums.count * sums.cols / W, grid.threads), grid.threads}, Problem<T>(op),
               op.dy.as<T>(), sums);
        finish_column_sums(launch, sums);
      });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kGeneric,
      {variant("packed", forward, {"heads", "kv_heads", "head_size", "epsilon"}),
       variant("packed", backward,
               {"heads", "kv_heads", "head_size", "no dq_weight", "no dk_weight", "accumulate"}),
       variant("across_heads", qk_norm_across_heads,
               {"heads", "kv_heads", "head_size", "epsilon", "spans_heads"}),
       variant("across_heads", qk_norm_across_heads_backward,
               {"heads", "kv_heads", "head_size", "no dq_weight", "no dk_weight", "accumulate",
                "spans_heads"})});
});

}  // namespace
}  // namespace kiln::cuda
