// One row through the whole model, in one kernel. A slot of the ring holds four strips, for a group
// of four warps.

#include "cuda/hopper/decode_chain.cuh"
#include "cuda/kernels/gelu.cuh"

namespace kiln::cuda::hopper::chain {
namespace {

using P = Bf16Pack;
constexpr int kMostChannels = 1600;  // A wider model's ring would not fit.
constexpr int kRowPacks = kMostChannels / kW;
constexpr int kRowWarps = (kRowPacks + kWarp - 1) / kWarp;
constexpr int kGroups = kWorkers / kWarp / kStrips;
constexpr int kSlots = 16;
static_assert(kSlots % kGroups == 0, "a group must see each turn of its slots");

struct Shared {
  P slots[kSlots][kStrips * kRowPacks];
  P input[kStrips * kRowPacks];
  float sums[kWorkers];  // One for each of the block's strips of a matrix.
  float2 moments[kRowWarps];
  AttentionMemory attention;
  Ring<kSlots> ring;
};

__device__ Share slots_of(const Stage& stage) {
  return Share(stage.long_rows ? stage.outputs : stage.outputs / kStrips);
}

__device__ void stream_weights(const Problem& p, Shared& shared) {
  const int size = kStrips * p.channels;
  int turn = 0;
#pragma unroll 1
  for (int stage = 0; stage < p.stage_count; ++stage) {
    const Share share = slots_of(p.stages[stage]);
    const bf16* from = p.stages[stage].weight + int64_t{share.first} * size;
#pragma unroll 1
    for (const int end = turn + share.count; turn < end; ++turn, from += size) {
      stream_bytes(shared_address(shared.slots[turn % kSlots]), from, size * sizeof(bf16),
                   claim_slot(p, shared.ring, turn, size * sizeof(bf16)));
    }
  }
}

/// A warp's copy of a strip's inputs, `Packs` for each lane.
template <int Packs>
class StripInput {
 public:
  /// Lanes past the end repeat the last pack of a strip, against an input of 0.
  __device__ StripInput(const P* input, int packs) {
#pragma unroll
    for (int i = 0; i < Packs; ++i) {
      const int place = i * kWarp + lane_index();
      places_[i] = min(place, packs - 1);
      x_[i] = place < packs ? input[place] : P{};
    }
  }

  /// This lane's term of the dot product. The tensor cores multiply each four lanes' weights with
  /// each four lanes' inputs, and only the diagonal of that is wanted. Words 0 and 1 of a pack meet
  /// in the upper half of one product, and words 2 and 3 in the lower half of another.
  [[nodiscard]] __device__ float times(const P* strip) const {
    Floats<4> upper{};
    Floats<4> lower{};
#pragma unroll
    for (int i = 0; i < Packs; ++i) {
      const P weights = strip[places_[i]];
      multiply_add(upper, x_[i], weights.words[0], weights.words[1]);
      multiply_add(lower, x_[i], weights.words[2], weights.words[3]);
    }
    const int row = lane_index() / 4;
    const float term = row % 2 == 0 ? upper[0] + lower[2] : upper[1] + lower[3];
    return lane_index() % 4 == row / 2 ? term : 0;
  }

 private:
  P x_[Packs];
  int places_[Packs];
};

/// All stages run through one copy of the code, which then stays in the instruction cache.
template <int Packs>
class Worker {
 public:
  __device__ Worker(const Problem& p, Shared& shared)
      : p_(p),
        shared_(shared),
        own_(static_cast<int>(threadIdx.x)),
        packs_(p.channels / kW),
        position_(*p.positions),
        skip_(own_ < packs_ ? P::load(p.x + own_ * kW) : P{}),
        outbox_(p.mail) {}

  __device__ void run() {
#pragma unroll 1
    for (int i = 0; i < p_.stage_count; ++i) {
      const Stage& stage = p_.stages[i];
      const int first = static_cast<int>(blockIdx.x) * kHeadSize;
      const bool attends = stage.cache != nullptr && first < p_.channels;
      const CachedHead<bf16> head{stage.cache + first, p_.channels, kHeadSize, position_};
      if (attends) bring_head_to_l2(head);
      multiply(stage, i + 1 == p_.stage_count);
      if (attends) {
        const float y = attend_to(head, shared_.attention, [&](int which, int pack) {
          return inbox_ + which * p_.channels + first + pack * kW;
        });
        if (own_ < kHeadSize) post(outbox_ + first + own_, y);
      }
      if (stage.cache != nullptr) next_mailbox(p_.channels);
    }
  }

 private:
  __device__ static int strip() { return static_cast<int>(threadIdx.x / kWarp % kStrips); }

  __device__ void next_mailbox(int written) {
    inbox_ = outbox_;
    outbox_ += written;
  }

  __device__ void multiply(const Stage& stage, bool makes_logits) {
    const Share share = slots_of(stage);
    const int rows_in_slot = stage.long_rows ? 1 : kStrips;
    const int output = share.first * rows_in_slot + own_;
    const bool finishes = own_ < share.count * rows_in_slot;
    const bf16 bias = finishes && stage.bias != nullptr ? stage.bias[output] : bf16{0.0F};
    if (stage.norm_weight != nullptr) {
      add_and_normalise(stage);
    } else {
      fetch(stage.long_rows ? kStrips * packs_ : packs_);
    }
    sync_workers();
    sum_strips(shared_.input + (stage.long_rows ? strip() * packs_ : 0), share.count);
    sync_workers();
    if (finishes) {
      float y = stage.long_rows ? 0 : shared_.sums[own_];
      for (int i = 0; stage.long_rows && i < kStrips; ++i) y += shared_.sums[own_ * kStrips + i];
      y += static_cast<float>(bias);
      if (makes_logits) {
        p_.logits[output] = y;
      } else {
        post(outbox_ + output, stage.gelu ? gelu<bf16>(y) : y);
      }
    }
    next_mailbox(stage.outputs);
  }

  /// Each block keeps the residual stream for itself.
  __device__ void add_and_normalise(const Stage& stage) {
    if (own_ >= Packs * kWarp) return;
    const bool active = own_ < packs_;
    const auto weight = NormPack::load(stage.norm_weight + (active ? own_ * kW : 0));
    const auto bias = NormPack::load(stage.norm_bias + (active ? own_ * kW : 0));
    if (active && inbox_ != nullptr) skip_ = rounded_sum(skip_, receive(inbox_ + own_ * kW));
    const float2 moments = warp_moments(skip_);
    if (lane_index() == 0) shared_.moments[own_ / kWarp] = moments;
    named_barrier(2, Packs * kWarp);
    if (active)
      shared_.input[own_] =
          as_fragment(normalised<Packs>(skip_, shared_.moments, p_.norm, weight, bias));
  }

  __device__ void fetch(int packs) {
    static_assert(kStrips * kRowPacks <= 2 * kWorkers);
    const int second = own_ + kWorkers;
    const P early = second < packs ? peek(inbox_ + second * kW) : P{};
    if (own_ < packs) shared_.input[own_] = as_fragment(receive(inbox_ + own_ * kW));
    if (second < packs) shared_.input[second] = as_fragment(receive(inbox_ + second * kW, early));
  }

  /// Each warp takes one strip of each of its group's slots.
  __device__ void sum_strips(const P* input, uint32_t slots) {
    const uint32_t group = threadIdx.x / kWarp / kStrips;
    const StripInput<Packs> x(input, packs_);
#pragma unroll 1
    for (uint32_t slot = (group - turn_) % kGroups; slot < slots; slot += kGroups) {
      const uint32_t turn = turn_ + slot;
      shared_.ring.wait_full(turn);
      const float sum = warp_reduce<Add>(x.times(shared_.slots[turn % kSlots] + strip() * packs_));
      if (lane_index() > 0) continue;
      shared_.sums[slot * kStrips + strip()] = sum;
      shared_.ring.empty(turn).arrive();
    }
    turn_ += slots;
  }

  const Problem& p_;
  Shared& shared_;
  int own_, packs_, position_;
  P skip_;
  const bf16* inbox_ = nullptr;
  bf16* outbox_;
  uint32_t turn_ = 0;
};

template <int Packs>
__global__ void __launch_bounds__(kThreads, 1) decode_kernel(const __grid_constant__ Problem p) {
  auto& shared = shared_layout<Shared>();
  prepare(p, shared.ring, kStrips);
  if (threadIdx.x < kWorkers) {
    Worker<Packs>(p, shared).run();
  } else if (threadIdx.x == kWorkers) {
    stream_weights(p, shared);
  }
}

bool streamed(Launch& launch, const DecodeModel& op) {
  const int64_t channels = op.x.cols();
  // A matrix is whole slots, and each of a block's strips has a worker to finish it.
  const auto has_few_strips = [&](const DecodeLayer& layer) {
    const int64_t strips = layer.weight.size() / channels;
    return strips % kStrips == 0 && strips <= int64_t{launch.multiprocessors()} * kWorkers;
  };
  if (op.x.rows() > 1 || channels > kMostChannels || !fits(launch, op, has_few_strips))
    return false;
  const Problem p = problem_of(launch, op, 1, kSlots, kStrips);
  auto* kernel = decode_kernel<kRowWarps>;
  if (channels <= 5 * kWarp * kW) kernel = decode_kernel<5>;
  if (channels <= 3 * kWarp * kW) kernel = decode_kernel<3>;
  launch(kernel, {launch.multiprocessors(), kThreads, sizeof(Shared), Start::kAllAtOnce}, p);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kHopper, {variant("hopper", streamed,
                                         {"norm_weight", "norm_bias", "bias", "epsilon", "gelu",
                                          "cache", "heads", "head_size"}),
                                 variant("hopper_batch", streamed_batch,
                                         {"norm_weight", "norm_bias", "bias", "epsilon", "gelu",
                                          "cache", "heads", "head_size", "page_tables"})});
});

}  // namespace
}  // namespace kiln::cuda::hopper::chain
