#include <bit>
#include "cuda/kernels/bias_grad.cuh"
#include "cuda/kernels/qk_norm_across_heads.cuh"
#include "cuda/kernels/qk_norm_in_warps.cuh"
#include "cuda/kernels/reduce.cuh"
#include "ops/qk_norm.h"

namespace kiln::cuda {
namespace {

template <class T>
struct Problem {
  template <class TypedOp>
  explicit Problem(const TypedOp& op)
      : x(op.qkv.template as<T>()),
        q_weight(op.q_weight.template as<float>()),
        k_weight(op.k_weight.template as<float>()),
        frequencies(op.rope.frequencies.template as<float>()),
        positions(op.rope.positions.template as<int32_t>()),
        rstd(op.rstd.template as<float>()),
        shape(op.shape),
        layout(op.layout),
        tokens(op.qkv.rows()),
        x_width(op.qkv.cols()),
        seq(static_cast<int>(op.qkv.shape()[1])),
        size(static_cast<int>(op.shape.head_size)),
        pairs(static_cast<int>(op.rope.frequencies.size())),
        normed(static_cast<int>(op.rstd.cols())),
        lanes(std::clamp(static_cast<int>(std::bit_floor(static_cast<unsigned>(size))) / 16, 4,
                         kWarp)),
        factor(op.rope.factor) {}

  /// The cosine and the sine of a pair's angle at a token, times the factor.
  [[nodiscard]] __device__ float2 turn(int64_t token, int pair) const {
    const auto position = static_cast<float>(positions != nullptr ? positions[token] : token % seq);
    float2 result;
    sincosf(position * frequencies[pair], &result.y, &result.x);
    return {result.x * factor, result.y * factor};
  }

  const T* x;
  const float *q_weight, *k_weight, *frequencies;
  const int32_t* positions;
  float* rstd;
  AttentionShape shape;
  QkvLayout layout;
  int64_t tokens, x_width;
  int seq, size, pairs, normed;
  int lanes;  ///< The threads that share a head.
  float factor;
};

/// Leaves the block's token's cosines, and then its sines, in shared memory for all of its heads.
/// Meanwhile the token comes to L2.
template <class T>
__device__ void prepare_token(const Problem<T>& p) {
  constexpr int kLine = 128 / sizeof(T);
  for (int64_t c = threadIdx.x * kLine; c < p.x_width && gridDim.x > 256; c += blockDim.x * kLine)
    bring_to_l2(p.x + blockIdx.x * p.x_width + c);
  auto* table = shared_memory<float>();
  for (auto pair = static_cast<int>(threadIdx.x); pair < p.pairs;
       pair += static_cast<int>(blockDim.x)) {
    const float2 turn = p.turn(blockIdx.x, pair);
    table[pair] = turn.x;
    table[p.pairs + pair] = turn.y;
  }
  __syncthreads();
}

/// The head of the block's token that a thread works on. Threads past the last one stay for the
/// shuffles, with no packs.
template <class T, int W>
struct Head {
  __device__ Head(const Problem<T>& problem, int first, int end)
      : p(problem),
        index(first + static_cast<int>(threadIdx.x) / p.lanes),
        size(index < end ? p.size : 0),
        in_x(blockIdx.x * p.x_width + p.layout.column_of(p.shape, index)),
        in_y(blockIdx.x * p.shape.qkv_width() + index * p.size),
        rstd(index < min(p.normed, end) ? p.rstd + int64_t{blockIdx.x} * p.normed + index
                                        : nullptr),
        weight(index < p.shape.heads ? p.q_weight : p.k_weight) {
    if (index >= p.shape.heads + p.shape.kv_heads) weight = nullptr;
  }

  [[nodiscard]] __device__ int own_column() const {
    return static_cast<int>(threadIdx.x) % p.lanes * W;
  }

  [[nodiscard]] __device__ float mean(float part) const {
    for (int distance = p.lanes / 2; distance > 0; distance /= 2)
      part += __shfl_xor_sync(kAllLanes, part, distance);
    return part / static_cast<float>(p.size);
  }

  [[nodiscard]] __device__ Floats<W> weighted(Floats<W> values, int c) const {
    if (weight == nullptr) return values;
    const auto scales = Pack<float, W>::load(weight + c);
#pragma unroll
    for (int i = 0; i < W; ++i) values[i] *= scales[i];
    return values;
  }

  /// Calls `use(column, values)` with each of the lane's packs from `load(column)`, after RoPE in
  /// this `direction`, which is 1 or −1.
  template <class Load, class Use>
  __device__ void for_turned_packs(float direction, const Load& load, const Use& use) const {
    const int pairs = weight != nullptr && size > 0 ? p.pairs : 0;
    for (int c = own_column(); c < pairs; c += p.lanes * W) {
      const Floats<W> a = load(c);
      const Floats<W> b = load(pairs + c);
      const auto cosine = Pack<float, W>::load(shared_memory<float>() + c);
      const auto sine = Pack<float, W>::load(shared_memory<float>() + pairs + c);
      Floats<W> low;
      Floats<W> high;
#pragma unroll
      for (int i = 0; i < W; ++i) {
        low[i] = a[i] * cosine[i] - b[i] * (direction * sine[i]);
        high[i] = b[i] * cosine[i] + a[i] * (direction * sine[i]);
      }
      use(c, low);
      use(pairs + c, high);
    }
    for (int c = 2 * pairs + own_column(); c < size; c += p.lanes * W) use(c, load(c));
  }

  const Problem<T>& p;
  int index, size;
  int64_t in_x, in_y;
  float* rstd;          ///< Null for a head that is only copied.
  const float* weight;  ///< Null for a head that does not turn.
};

/// A block for each token.
template <class T, int W>
__global__ void __launch_bounds__(1024)
    forward_kernel(const __grid_constant__ Problem<T> p, const T* shared, T* y, float epsilon) {
  using P = Pack<T, W>;
  release_next_kernel_if_small();
  if (blockIdx.x == 0 && int64_t{threadIdx.x} * 8 < p.size) {
    bring_to_l2(p.q_weight + threadIdx.x * 8);
    if (p.k_weight != nullptr) bring_to_l2(p.k_weight + threadIdx.x * 8);
  }
  prepare_token(p);
  await_previous_kernel();
  const auto heads = static_cast<int>(p.shape.heads + 2 * p.shape.kv_heads);
  for (int first = 0; first < heads; first += static_cast<int>(blockDim.x) / p.lanes) {
    const Head<T, W> head(p, first, heads);
    const T* x = head.rstd == nullptr && shared != nullptr ? shared + head.in_y : p.x + head.in_x;
    float squares = 0;
#pragma unroll 2
    for (int c = head.own_column(); c < head.size; c += p.lanes * W) {
      const P pack = P::load(x + c);
#pragma unroll
      for (int i = 0; i < W; ++i) squares += pack[i] * pack[i];
    }
    squares = head.mean(squares);
    const float rstd = head.rstd != nullptr ? rsqrtf(squares + epsilon) : 1;
    head.for_turned_packs(
        1,
        [&](int c) {
          Floats<W> values = P::load(x + c).floats();
#pragma unroll
          for (float& value : values.at) value *= rstd;
          return head.weighted(values, c);
        },
        [&](int c, const Floats<W>& values) { P::of(values).store(y + head.in_y + c); });
    if (head.rstd != nullptr && head.own_column() == 0) *head.rstd = rstd;
  }
}

/// With g = dy · weight: dx = rstd · (g − x · rstd² · mean(g · x)). A key that is also the value
/// has both gradients in its g.
template <class T, int W>
__global__ void __launch_bounds__(1024)
    backward_kernel(const __grid_constant__ Problem<T> p, const T* dy, T* dx, int heads) {
  using P = Pack<T, W>;
  prepare_token(p);
  await_previous_kernel();
  for (int first = 0; first < heads; first += static_cast<int>(blockDim.x) / p.lanes) {
    const Head<T, W> head(p, first, heads);
    const bool is_also_value = p.layout.keys_as_values && head.index >= p.shape.heads;
    const auto for_packs = [&](const auto& body) {
      head.for_turned_packs(
          -1, [&](int c) { return P::load(dy + head.in_y + c).floats(); },
          [&](int c, const Floats<W>& d) {
            Floats<W> g = head.weighted(d, c);
            if (is_also_value) g += P::load(dy + head.in_y + p.shape.kv_width() + c).floats();
            body(c, g, P::load(p.x + head.in_x + c));
          });
    };
    const float rstd = head.rstd != nullptr ? *head.rstd : 1;
    float gx = 0;
    for_packs([&](int, const Floats<W>& g, const P& x) {
#pragma unroll
      for (int i = 0; i < W; ++i) gx += g[i] * x[i];
    });
    gx = head.mean(gx);
    const float slope = head.rstd != nullptr ? rstd * rstd * gx : 0;
    for_packs([&](int c, Floats<W> g, const P& x) {
#pragma unroll
      for (int i = 0; i < W; ++i) g[i] = rstd * (g[i] - x[i] * slope);
      P::of(g).store(dx + head.in_x + c);
    });
  }
}

/// A thread for each pack of each partial row, which takes every `sums.count`-th token.
template <class T, int W>
__global__ void __launch_bounds__(1024)
    weights_kernel(const __grid_constant__ Problem<T> p, const T* dy, PartialSums sums) {
  using P = Pack<T, W>;
  const int64_t part = thread_index() / (p.size / W);
  const auto c = static_cast<int>(thread_index() % (p.size / W)) * W;
  if (part >= sums.count) return;
  const bool turns = c < 2 * p.pairs;
  const int partner = turns ? (c + p.pairs) % (2 * p.pairs) : c;
  const auto queries = static_cast<int>(p.shape.heads);
  Floats<W> totals[2]{};
  for (int64_t token = part; token < p.tokens; token += sums.count) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      // RoPE is the same for all heads, so it is undone on their sums.
      Floats<W> own{};
      Floats<W> crossed{};
      const int end = min(queries + which * static_cast<int>(p.shape.kv_heads), p.normed);
#pragma unroll 2
      for (int head = which * queries; head < end; ++head) {
        const P x = P::load(p.x + token * p.x_width + p.layout.column_of(p.shape, head) + c);
        const T* d = dy + token * p.shape.qkv_width() + head * p.size;
        const P here = P::load(d + c);
        const P there = P::load(d + partner);
        const float rstd = p.rstd[token * p.normed + head];
#pragma unroll
        for (int i = 0; i < W; ++i) {
          own[i] += here[i] * (x[i] * rstd);
          crossed[i] += there[i] * (x[i] * rstd);
        }
      }
#pragma unroll
      for (int i = 0; i < W; ++i) {
        const float2 turn = turns ? p.turn(token, min(c, partner) + i) : float2{1, 0};
        totals[which][i] += own[i] * turn.x + crossed[i] * (c < partner ? turn.y : -turn.y);
      }
    }
  }
  Pack<float, W>::of(totals[0]).store(sums.row(part, 0) + c);
  Pack<float, W>::of(totals[1]).store(sums.row(part, 1) + c);
}

template <class T>
Grid grid_for(const Launch& launch, const Problem<T>& p, int64_t heads) {
  const int64_t threads = heads * p.lanes;
  const int64_t passes = ceil_div(threads, 512);
  return {p.tokens, launch.block_size(static_cast<int>(round_up(ceil_div(threads, passes), kWarp))),
          2 * int64_t{sizeof(float)} * p.pairs, Start::kEarly};
}

template <class TypedOp, class... Tensors>
bool is_packed(const TypedOp& op, const Tensors&... others) {
  return (op.shape.head_size | op.rope.frequencies.size()) * size_of(op.qkv.dtype()) % 16 == 0 &&
         all_aligned(op.qkv, op.q_weight, op.k_weight, others...);
}

bool forward(Launch& launch, const QkNorm& op) {
  if (qk_norm_in_warps(launch, op)) return true;
  dispatch_width(op.qkv.dtype(), is_packed(op, op.y, op.shared),
                 [&]<class T, int W>(T, Constant<W>) {
                   const Problem<T> p(op);
                   launch(forward_kernel<T, W>, grid_for(launch, p, op.y.cols() / p.size), p,
                          op.shared.as<T>(), op.y.as<T>(), op.epsilon);
                 });
  return true;
}

bool backward(Launch& launch, const QkNormBackward& op) {
  constexpr int64_t kMostParts = 4096;
  constexpr int kThreads = 256;
  const int64_t heads =
      op.shape.heads + (op.qkv.cols() - op.layout.query_width(op.shape)) / op.shape.head_size;
  dispatch_width(
      op.qkv.dtype(), is_packed(op, op.dy, op.dqkv), [&]<class T, int W>(T, Constant<W>) {
        const Problem<T> p(op);
        if (!qk_norm_in_warps(launch, op))
          launch(backward_kernel<T, W>, grid_for(launch, p, heads), p, op.dy.as<T>(),
                 op.dqkv.as<T>(), static_cast<int>(heads));
        if (!op.dq_weight && !op.dk_weight) return;
        const PartialSums sums =
            make_partial_sums(launch, std::min(op.qkv.rows(), kMostParts), op.shape.head_size,
                              {op.dq_weight, op.dk_weight}, op.accumulate);
        launch(weights_kernel<T, W>, {ceil_div(sums.count * sums.cols / W, kThreads), kThreads}, p,
               op.dy.as<T>(), sums);
        finish_column_sums(launch, sums);
      });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kGeneric,
      {variant("packed", forward,
               {"heads", "kv_heads", "head_size", "epsilon", "positions", "frequencies", "factor",
                "gated", "normed_values", "keys_as_values", "shared_kv", "shared", "no k_weight"}),
       variant("packed", backward,
               {"heads", "kv_heads", "head_size", "no dq_weight", "no dk_weight", "accumulate",
                "positions", "frequencies", "factor", "gated", "normed_values", "keys_as_values",
                "shared_kv", "no k_weight"}),
       variant("across_heads", qk_norm_across_heads,
               {"heads", "kv_heads", "head_size", "epsilon", "spans_heads"}),
       variant("across_heads", qk_norm_across_heads_backward,
               {"heads", "kv_heads", "head_size", "no dq_weight", "no dk_weight", "accumulate",
                "spans_heads"})});
});

}  // namespace
}  // namespace kiln::cuda
