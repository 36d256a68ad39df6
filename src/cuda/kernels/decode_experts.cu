// Decoding through a mixture of experts, in two kernels. Each block works out the picks for itself,
// so no kernel stands between the router's matmul and the weights, and the second kernel can fetch
// its first weights while the first still runs.

#include <cuda_pipeline_primitives.h>
#include "cuda/kernels/decode_matmul.cuh"
#include "cuda/kernels/glu.cuh"
#include "cuda/kernels/routing.cuh"
#include "ops/decode_experts.h"

namespace kiln::cuda {
namespace {

using P = Bf16Pack;
constexpr int kW = kPackWidth<bf16>;
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr int kMostTokens = 8;
// Two blocks of the first kernel and one of the second fit on one of Hopper's multiprocessors.
constexpr int kUpStages = 6;
constexpr int kDownStages = 8;

struct Problem {
  RouterView<bf16> router;
  const bf16 *x, *up, *up_bias, *down, *down_bias, *addend;
  const float *norm_weight, *logits;
  bf16 *hidden, *y;  ///< `hidden` is (tokens, picks, width), and has the gates in it.
  Glu glu;
  float epsilon;
  int tokens, channels, width;
};

/// A block works for one token. Its warps and those of the token's other blocks take items in turn.
struct Share {
  __device__ Share(const Problem& p, int items)
      : token(static_cast<int>(blockIdx.x) % p.tokens),
        first(static_cast<int>(blockIdx.x) / p.tokens * kWarps +
              static_cast<int>(threadIdx.x / kWarp)),
        step(static_cast<int>(gridDim.x) / p.tokens * kWarps),
        count((items - first + step - 1) / step) {}

  [[nodiscard]] __device__ int item(int index) const { return first + index * step; }

  int token, first, step, count;
};

struct RowPair {
  const bf16 *first, *second;
};

/// Brings a warp `count` pairs of weight rows, through a ring in which each lane has places of its
/// own.
template <int Stages, class PairAt>
class PairStream {
 public:
  static constexpr int kPacks = Stages * 2 * kThreads;

  __device__ PairStream(P* ring, int count, int length, const PairAt& pair_at)
      : ring_(ring + threadIdx.x), count_(count), length_(length), pair_at_(pair_at) {
#pragma unroll 1
    for (int stage = 0; stage < Stages; ++stage) fill();
  }

  /// Adds this lane's share of the next pair's products with x, which is in shared memory.
  __device__ void add_products(float2& sums, const P* x) {
    for (int first = 0; first < length_; first += kWarp * kW) {
      __pipeline_wait_prior(Stages - 1);
      if (const int col = first + lane_index() * kW; col < length_) {
        const P inputs = x[col / kW];
        const P one = ring_[slot_];
        const P other = ring_[slot_ + kThreads];
#pragma unroll
        for (int i = 0; i < kW; ++i)
          sums = {sums.x + inputs[i] * one[i], sums.y + inputs[i] * other[i]};
      }
      fill();
    }
  }

 private:
  __device__ void fill() {
    if (next_ < count_) {
      if (next_col_ == 0) rows_ = pair_at_(next_);
      if (const int col = next_col_ + lane_index() * kW; col < length_) {
        copier_.start(shared_address(ring_ + slot_), rows_.first + col);
        copier_.start(shared_address(ring_ + slot_ + kThreads), rows_.second + col);
      }
      next_col_ = next_col_ + kWarp * kW < length_ ? next_col_ + kWarp * kW : 0;
      next_ += next_col_ == 0 ? 1 : 0;
    }
    __pipeline_commit();
    slot_ = slot_ + 2 * kThreads == kPacks ? 0 : slot_ + 2 * kThreads;
  }

  P* ring_;
  int count_, length_;
  const PairAt& pair_at_;
  WeightCopier copier_;
  RowPair rows_{};
  int next_ = 0, next_col_ = 0;
  int slot_ = 0;  ///< The oldest.
};

/// By the whole block.
__device__ void share_picks(const Problem& p, int token, Pick (&picks)[kMostPicks]) {
  if (threadIdx.x < kWarp)
    picks[threadIdx.x] = pick_experts(p.router, p.logits + token * p.router.experts);
  __syncthreads();
}

/// By the whole block. Leaves x times any norm's weight in shared memory, and returns the norm's
/// factor.
__device__ float take_input(const Problem& p, int token, P* x) {
  float2 moments{};
  for (auto pack = static_cast<int>(threadIdx.x); pack < p.channels / kW; pack += kThreads) {
    const P values = x[pack] = P::load(p.x + token * p.channels + pack * kW);
    if (p.norm_weight == nullptr) continue;
    add_moments(moments, values);
    const NormPack weight = NormPack::load(p.norm_weight + pack * kW);
    Floats<kW> weighted;
#pragma unroll
    for (int i = 0; i < kW; ++i) weighted[i] = values[i] * weight[i];
    x[pack] = P::of(weighted);
  }
  const float squares = block_reduce<Add>(moments.y);
  return p.norm_weight != nullptr ? rsqrtf(squares / static_cast<float>(p.channels) + p.epsilon)
                                  : 1;
}

/// An item is one element of a pick's hidden layer, from its gate's row and its value's.
__global__ void __launch_bounds__(kThreads, 4) up_kernel(const __grid_constant__ Problem p) {
  __shared__ Pick picks[kMostPicks];
  const Share share(p, p.router.picks * p.width);
  await_previous_kernel();
  release_next_kernel();  // Only now, since that kernel reads the logits before it waits.
  if (const auto col = static_cast<int>(threadIdx.x) * kWarp; col < p.channels) {
    bring_to_l2(p.x + share.token * p.channels + col);
    if (p.norm_weight != nullptr) bring_to_l2(p.norm_weight + col);
  }
  share_picks(p, share.token, picks);
  const auto gate_row = [&](int item) {
    return 2 * int64_t{picks[item / p.width].expert} * p.width + item % p.width;
  };
  const auto pair_at = [&](int index) {
    const bf16* row = p.up + gate_row(share.item(index)) * p.channels;
    return RowPair{row, row + int64_t{p.width} * p.channels};
  };
  using Stream = PairStream<kUpStages, decltype(pair_at)>;
  Stream stream(shared_memory<P>(), share.count, p.channels, pair_at);
  P* x = shared_memory<P>() + Stream::kPacks;
  const float factor = take_input(p, share.token, x);
  for (int index = 0; index < share.count; ++index) {
    const int item = share.item(index);

    const bf16* bias = p.up_bias != nullptr ? p.up_bias + gate_row(item) : nullptr;
    const float2 biases = bias != nullptr ? float2{bias[0], bias[p.width]} : float2{};
    float2 sums{};
    stream.add_products(sums, x);
    const GluPoint<bf16> point(p.glu, factor * warp_reduce<Add>(sums.x) + biases.x,
                               factor * warp_reduce<Add>(sums.y) + biases.y);
    if (lane_index() == 0)
      p.hidden[share.token * p.router.picks * p.width + item] =
          picks[item / p.width].gate * point.y;
  }
}

/// An item is two channels of y, each a sum over all picks.
__global__ void __launch_bounds__(kThreads, 4) down_kernel(const __grid_constant__ Problem p) {
  __shared__ Pick picks[kMostPicks];
  release_next_kernel();
  const Share share(p, p.channels / 2);
  const int count = p.router.picks;
  share_picks(p, share.token, picks);
  const auto pair_at = [&](int index) {
    const bf16* row = p.down + (int64_t{picks[index % count].expert} * p.channels +
                                2 * share.item(index / count)) *
                                   p.width;
    return RowPair{row, row + p.width};
  };
  using Stream = PairStream<kDownStages, decltype(pair_at)>;
  Stream stream(shared_memory<P>(), share.count * count, p.width, pair_at);
  P* hidden = shared_memory<P>() + Stream::kPacks;
  await_previous_kernel();

#pragma unroll 3
  for (auto pack = static_cast<int>(threadIdx.x); pack < count * p.width / kW; pack += kThreads)
    hidden[pack] = P::load(p.hidden + share.token * count * p.width + pack * kW);
  __syncthreads();
  using Two = Pack<bf16, 2>;
  for (int index = 0; index < share.count; ++index) {
    const int channel = 2 * share.item(index);
    const Pick own = picks[lane_index()];
    const Two bias = p.down_bias != nullptr && own.expert >= 0
                         ? Two::load(p.down_bias + own.expert * p.channels + channel)
                         : Two{};
    const Two addend =
        p.addend != nullptr ? Two::load(p.addend + share.token * p.channels + channel) : Two{};
    float2 sums{};
    for (int pick = 0; pick < count; ++pick)
      stream.add_products(sums, hidden + pick * p.width / kW);
    const Two y = Two::of({{warp_reduce<Add>(sums.x + own.gate * bias[0]) + addend[0],
                            warp_reduce<Add>(sums.y + own.gate * bias[1]) + addend[1]}});
    if (lane_index() == 0) y.store(p.y + share.token * p.channels + channel);
  }
}

bool streamed(Launch& launch, const DecodeExperts& op) {
  const int64_t tokens = op.x.rows();
  const int64_t channels = op.x.cols();
  const int64_t width = op.down.cols();
  constexpr int64_t kStageBytes = int64_t{sizeof(P)} * 2 * kThreads;
  const int64_t up_bytes = kUpStages * kStageBytes + 2 * channels;
  const int64_t down_bytes = kDownStages * kStageBytes + 2 * op.picks * width;
  if (op.x.dtype() != DType::kBF16 || tokens > kMostTokens ||
      !rows_are_packed(op.x, op.up, op.norm_weight, op.addend, op.y) ||
      !rows_are_packed(op.down, op.down_bias) ||
      std::max(up_bytes, down_bytes) > launch.shared_limit())
    return false;
  const Problem p{{op.rule, op.logits.cols(), op.picks},
                  op.x.as<bf16>(),
                  op.up.as<bf16>(),
                  op.up_bias.as<bf16>(),
                  op.down.as<bf16>(),
                  op.down_bias.as<bf16>(),
                  op.addend.as<bf16>(),
                  op.norm_weight.as<float>(),
                  op.logits.as<float>(),
                  launch.scratch<bf16>(tokens * op.picks * width),
                  op.y.as<bf16>(),
                  op.glu,
                  op.epsilon,
                  static_cast<int>(tokens),
                  static_cast<int>(channels),
                  static_cast<int>(width)};
  const auto run = [&](auto* kernel, int64_t items, int64_t bytes) {
    const int64_t each =
        std::clamp<int64_t>(2 * launch.multiprocessors() / tokens, 1, ceil_div(items, kWarps));
    launch.prefer_shared_memory(kernel);
    launch(kernel, {each * tokens, kThreads, bytes, Start::kEarly}, p);
  };
  run(up_kernel, op.picks * width, up_bytes);
  run(down_kernel, channels / 2, down_bytes);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric,
                 {variant("streamed", streamed,
                          {"norm_weight", "up_bias", "down_bias", "addend", "router_bias", "scales",
                           "factor", "renormalise", "gelu", "limit", "picks", "epsilon"})});
});

}  // namespace
}  // namespace kiln::cuda
