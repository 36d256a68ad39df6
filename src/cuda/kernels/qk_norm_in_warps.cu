// QK-norm and RoPE with a warp for each token. A lane has eight pairs that turn together, so their
// angles and weights stay in its registers for all heads, and each value is read once.

#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/qk_norm_in_warps.cuh"
#include "cuda/kernels/reduce.cuh"

namespace kiln::cuda {
namespace {

constexpr int kTokenWarps = 4;

struct TokenProblem {
  const bf16* x;
  const bf16* dy;  ///< Only in the backward pass.
  bf16* out;
  float* rstd;
  const float *q_weight, *k_weight, *frequencies;
  const int32_t* positions;
  int64_t tokens;
  int seq, heads, kv_heads;
  float factor, epsilon;
};

/// `Lanes` share a head of 16 · Lanes channels.
template <int Lanes, bool IsBackward>
class TokenWarp {
 public:
  __device__ TokenWarp(const TokenProblem& p, int64_t token)
      : p_(p),
        normed_(p.heads + p.kv_heads),
        start_(token * (normed_ + p.kv_heads) * kSize),
        rstd_(p.rstd + token * normed_) {
    constexpr int kOwn = 8 * Lanes / kWarp;  // The lanes that have the same pairs share the work.
    // The first heads come to L2 while the angles are found. Asking for more only slows the loads.
    if (const int c = 32 * lane_index(); c < normed_ * kSize) {
      bring_to_l2(p.x + start_ + c);
      if constexpr (IsBackward) bring_to_l2(p.dy + start_ + c);
    }
    const auto position =
        static_cast<float>(p.positions != nullptr ? p.positions[token] : token % p.seq);
    float cosines[kOwn];
    float sines[kOwn];
#pragma unroll
    for (int j = 0; j < kOwn; ++j) {
      sincosf(position * p.frequencies[column() + lane_index() / Lanes * kOwn + j], &sines[j],
              &cosines[j]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int owner = i / kOwn * Lanes + lane_index() % Lanes;
      cosines_[i] = p.factor * __shfl_sync(kAllLanes, cosines[i % kOwn], owner);
      sines_[i] = p.factor * __shfl_sync(kAllLanes, sines[i % kOwn], owner);
    }
  }

  __device__ void run() const {
    take_heads(0, p_.heads, p_.q_weight);
    take_heads(p_.heads, normed_, p_.k_weight);
    const bf16* from = IsBackward ? p_.dy : p_.x;
    if (from == p_.out) return;
#pragma unroll 4
    for (int c = normed_ * kSize + 8 * lane_index(); c < (normed_ + p_.kv_heads) * kSize;
         c += 8 * kWarp)
      same_bits<Bf16Pack>(__ldcg(reinterpret_cast<const uint4*>(from + start_ + c)))
          .store(p_.out + start_ + c);
  }

 private:
  static constexpr int kSize = 16 * Lanes;

  /// A lane's packs from the two halves of a head.
  template <class T>
  struct Halves {
    Pack<T, 8> low, high;

    __device__ static Halves load(const T* head) {
      return {Pack<T, 8>::load(head + column()), Pack<T, 8>::load(head + kSize / 2 + column())};
    }
  };
  struct Inputs {
    Halves<bf16> x, dy;
    float rstd;
  };
  struct Result {
    Floats<8> low, high;
    float rstd;
  };

  __device__ static int column() { return lane_index() % Lanes * 8; }

  [[nodiscard]] __device__ Inputs load(int head) const {
    const int64_t at = start_ + head * kSize;
    if constexpr (IsBackward)
      return {Halves<bf16>::load(p_.x + at), Halves<bf16>::load(p_.dy + at), rstd_[head]};
    return {Halves<bf16>::load(p_.x + at), {}, 0};
  }

  /// Lanes past the last head repeat it, and store nothing.
  __device__ void take_heads(int first, int end, const float* weight) const {
    const auto weights = Halves<float>::load(weight);
    const int own = lane_index() / Lanes;
    Inputs next = load(min(first + own, end - 1));
#pragma unroll 1
    for (; first < end; first += kWarp / Lanes) {
      const int head = first + own;
      const Inputs inputs = next;
      next = load(min(head + kWarp / Lanes, end - 1));
      const Result result = IsBackward ? gradient(inputs, weights) : output(inputs.x, weights);
      if (head >= end) continue;
      bf16* to = p_.out + start_ + head * kSize + column();
      Bf16Pack::of(result.low).store(to);
      Bf16Pack::of(result.high).store(to + kSize / 2);
      if (!IsBackward && column() == 0) rstd_[head] = result.rstd;
    }
  }

  [[nodiscard]] __device__ Result output(const Halves<bf16>& x, const Halves<float>& w) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) squares += x.low[i] * x.low[i] + x.high[i] * x.high[i];
    Result y;
    y.rstd = rsqrtf(warp_reduce<Add, Lanes>(squares) / kSize + p_.epsilon);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float a = x.low[i] * y.rstd * w.low[i];
      const float b = x.high[i] * y.rstd * w.high[i];
      y.low[i] = a * cosines_[i] - b * sines_[i];
      y.high[i] = b * cosines_[i] + a * sines_[i];
    }
    return y;
  }

  /// With g = weight · dy turned back: dx = rstd · (g − x · rstd² · mean(g · x)).
  [[nodiscard]] __device__ Result gradient(const Inputs& in, const Halves<float>& w) const {
    Result g{};
    float gx = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      g.low[i] = (in.dy.low[i] * cosines_[i] + in.dy.high[i] * sines_[i]) * w.low[i];
      g.high[i] = (in.dy.high[i] * cosines_[i] - in.dy.low[i] * sines_[i]) * w.high[i];
      gx += g.low[i] * in.x.low[i] + g.high[i] * in.x.high[i];
    }
    const float slope = in.rstd * in.rstd * warp_reduce<Add, Lanes>(gx) / kSize;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      g.low[i] = in.rstd * (g.low[i] - in.x.low[i] * slope);
      g.high[i] = in.rstd * (g.high[i] - in.x.high[i] * slope);
    }
    return g;
  }

  const TokenProblem& p_;
  int normed_;
  int64_t start_;
  float* rstd_;
  float cosines_[8]{}, sines_[8]{};
};

template <int Lanes, bool IsBackward>
__global__ void __launch_bounds__(kTokenWarps* kWarp, 4)
    token_warps_kernel(const __grid_constant__ TokenProblem p) {
  await_previous_kernel();
  if (const int64_t token = thread_index() / kWarp; token < p.tokens)
    TokenWarp<Lanes, IsBackward>(p, token).run();
}

template <bool IsBackward, class TypedOp>
bool launch_token_warps(const Launch& launch, const TypedOp& op, const Tensor& dy,
                        const Tensor& out, float epsilon) {
  constexpr int64_t kFewestTokens = 512;  // With fewer, a block for each token ends sooner.
  const int64_t size = op.shape.head_size;
  if (op.qkv.dtype() != DType::kBF16 || op.qkv.rows() < kFewestTokens || op.layout != QkvLayout() ||
      2 * op.rope.frequencies.size() != size ||
      !all_aligned(op.qkv, op.q_weight, op.k_weight, dy, out))
    return false;
  const TokenProblem p{op.qkv.template as<bf16>(),
                       dy.as<bf16>(),
                       out.as<bf16>(),
                       op.rstd.template as<float>(),
                       op.q_weight.template as<float>(),
                       op.k_weight.template as<float>(),
                       op.rope.frequencies.template as<float>(),
                       op.rope.positions.template as<int32_t>(),
                       op.qkv.rows(),
                       static_cast<int>(op.qkv.shape()[1]),
                       static_cast<int>(op.shape.heads),
                       static_cast<int>(op.shape.kv_heads),
                       op.rope.factor,
                       epsilon};
  const auto launch_with = [&]<int Lanes>(Constant<Lanes>) {
    if (size == 16 * Lanes)
      launch(token_warps_kernel<Lanes, IsBackward>,
             {ceil_div(p.tokens, kTokenWarps), kTokenWarps * kWarp, 0, Start::kEarly}, p);
    return size == 16 * Lanes;
  };
  return launch_with(Constant<4>()) || launch_with(Constant<8>()) || launch_with(Constant<16>());
}

}  // namespace

bool qk_norm_in_warps(const Launch& launch, const QkNorm& op) {
  return launch_token_warps<false>(launch, op, {}, op.y, op.epsilon);
}

bool qk_norm_in_warps(const Launch& launch, const QkNormBackward& op) {
  return launch_token_warps<true>(launch, op, op.dy, op.dqkv, 0);
}

}  // namespace kiln::cuda
