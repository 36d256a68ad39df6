// One row through the whole model, in one kernel with a block on each multiprocessor.
//
// A matmul can start only when all blocks have ended the one before, and with a kernel for each,
// memory idles meanwhile. Here one thread of each block streams its share of every matrix into a
// ring, as far ahead as the ring allows, and the others take the matmuls in turn. Activations pass
// between blocks through mailboxes.

#include <cooperative_groups.h>

#include "cuda/hopper/async.cuh"
#include "cuda/hopper/mailbox.cuh"
#include "cuda/kernels/decode_attention.cuh"
#include "cuda/kernels/decode_matmul.cuh"
#include "cuda/kernels/gelu.cuh"
#include "ops/decode.h"

namespace kiln::cuda::hopper {
namespace {

using P = Bf16Pack;
constexpr int kW = kPackWidth<bf16>;
constexpr int kWorkers = kAttendingThreads;
constexpr int kThreads = kWorkers + kWarp;
constexpr int kMostStages = 4 * 48 + 1;  // GPT-2 1.5B's layers, and the head.
constexpr int kMostChannels = 1600;      // A wider model's ring would not fit.
constexpr int kHeadSize = 64;
constexpr int kRowPacks = kMostChannels / kW;
constexpr int kRowWarps = (kRowPacks + kWarp - 1) / kWarp;

// A strip is C weights: a row of most matrices, and a quarter of one of `down`. A slot of the ring
// holds four, for a group of four warps.
constexpr int kStrips = 4;
constexpr int kGroups = kWorkers / kWarp / kStrips;
constexpr int kSlots = 16;
/// Enough to keep memory busy. With more, the workers' reads queue behind them.
constexpr int kBytesInFlight = 40 << 10;
static_assert(kSlots % kGroups == 0, "a group must see each turn of its slots");

/// A matmul. Its input is the latest mailbox, and its output the next.
struct Stage {
  const bf16 *weight, *bias;
  const float *norm_weight, *norm_bias;  ///< With these, the input is added to the residual stream.
  bf16* cache;                           ///< With this, attention follows.
  int slots;
  bool long_rows, gelu;
};

struct Problem {
  const bf16* x;
  const int32_t* position;
  bf16* mail;
  float* logits;
  int channels, mail_size, slots_in_flight, stage_count;
  NormSettings norm;
  Stage stages[kMostStages];
};

struct Shared {
  P slots[kSlots][kStrips * kRowPacks];
  P input[kStrips * kRowPacks];
  float sums[kWorkers];  // One for each of the block's strips of a matrix.
  float2 moments[kRowWarps];
  Mixture<kW> mixtures[kAttendingWarps * kHeadSize / kW];
  Ring<kSlots> ring;
};

/// This block's slots of a stage.
struct Share {
  __device__ explicit Share(const Stage& stage)
      : first(static_cast<int>(stage.slots * blockIdx.x / gridDim.x)),
        count(static_cast<int>(stage.slots * (blockIdx.x + 1) / gridDim.x) - first) {}
  int first, count;
};

__device__ void stream_weights(const Problem& p, Shared& shared) {
  const int size = kStrips * p.channels;
  int turn = 0;
#pragma unroll 1
  for (int stage = 0; stage < p.stage_count; ++stage) {
    const Share share(p.stages[stage]);
    const bf16* from = p.stages[stage].weight + int64_t{share.first} * size;
#pragma unroll 1
    for (const int end = turn + share.count; turn < end; ++turn, from += size) {
      shared.ring.wait_empty(turn);
      if (turn >= p.slots_in_flight) shared.ring.wait_full(turn - p.slots_in_flight);
      Barrier& full = shared.ring.full(turn);
      full.arrive_expecting(size * sizeof(bf16));
      stream_bytes(shared_address(shared.slots[turn % kSlots]), from, size * sizeof(bf16), full);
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
        position_(*p.position),
        skip_(own_ < packs_ ? P::load(p.x + own_ * kW) : P{}),
        outbox_(p.mail) {}

  __device__ void run() {
#pragma unroll 1
    for (int i = 0; i < p_.stage_count; ++i) {
      const Stage& stage = p_.stages[i];
      const int first = static_cast<int>(blockIdx.x) * kHeadSize;
      const bool attends = stage.cache != nullptr && first < p_.channels;
      const CachedHead<bf16> head{stage.cache + first, p_.channels, kHeadSize, position_};
      if (attends) head.bring_to_l2();
      multiply(stage, i + 1 == p_.stage_count);
      if (attends) attend_to(head, first);
      if (stage.cache != nullptr) next_mailbox(p_.channels);
    }
  }

 private:
  __device__ static int strip() { return static_cast<int>(threadIdx.x / kWarp % kStrips); }
  __device__ static void sync_workers() { named_barrier(1, kWorkers); }

  __device__ void next_mailbox(int written) {
    inbox_ = outbox_;
    outbox_ += written;
  }

  __device__ void multiply(const Stage& stage, bool makes_logits) {
    const Share share(stage);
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
    next_mailbox(stage.slots * rows_in_slot);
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

  /// `first` is the head's first column.
  __device__ void attend_to(const CachedHead<bf16>& head, int first) {
    constexpr int kLanes = kHeadSize / kW;
    const float y = attend(head, kLanes, shared_.mixtures, [&] {
      const bf16* from = inbox_ + own_ / kLanes * p_.channels + first + own_ % kLanes * kW;
      if (own_ < 3 * kLanes) shared_.input[own_] = receive(from);
      sync_workers();
      const auto* query = reinterpret_cast<const bf16*>(shared_.input);
      return Newest<bf16>{query, query + kHeadSize, query + 2 * kHeadSize};
    });
    if (own_ < kHeadSize) post(outbox_ + first + own_, y);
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
  if (threadIdx.x == 0) shared.ring.init(1, kStrips);
  publish_shared();
  blank(p.mail, p.mail_size);
  cooperative_groups::this_grid().sync();
  if (threadIdx.x < kWorkers) {
    Worker<Packs>(p, shared).run();
  } else if (threadIdx.x == kWorkers) {
    stream_weights(p, shared);
  }
}

/// Whether a stage's rows are one strip or four, and each block can finish its share of them.
bool fits(const DecodeStage& stage, int64_t channels, int64_t blocks) {
  const DecodeLayer& layer = stage.layer;
  const int64_t inputs = layer.weight.cols();
  const bool long_rows = inputs == kStrips * channels && !layer.norm_weight;
  const bool attention_fits = stage.shape.head_size == kHeadSize &&
                              stage.shape.query_width() == channels && stage.shape.heads <= blocks;
  return (long_rows || (inputs == channels && layer.weight.rows() % kStrips == 0)) &&
         layer.weight.size() / channels <= blocks * kWorkers &&
         (!layer.norm_weight || layer.norm_bias) && (!stage.cache || attention_fits) &&
         all_aligned(layer.norm_weight, layer.norm_bias, layer.weight, layer.bias, stage.cache);
}

bool fits(const Launch& launch, const DecodeModel& op) {
  const int64_t channels = op.x.cols();
  const DecodeLayer& first = op.stages.front().layer;
  return is_hopper(launch) && op.x.dtype() == DType::kBF16 && op.x.rows() == 1 &&
         std::ssize(op.stages) <= kMostStages && channels <= kMostChannels && channels % kW == 0 &&
         all_aligned(op.x, op.logits) &&
         std::ranges::all_of(op.stages, [&](const DecodeStage& stage) {
           const bool same_epsilon =
               !stage.layer.norm_weight || stage.layer.epsilon == first.epsilon;
           return same_epsilon && fits(stage, channels, launch.multiprocessors());
         });
}

bool streamed(Launch& launch, const DecodeModel& op) {
  if (!fits(launch, op)) return false;
  const auto channels = static_cast<int>(op.x.cols());
  Problem p{.x = op.x.as<bf16>(),
            .position = op.positions.as<int32_t>(),
            .mail = nullptr,
            .logits = op.logits.as<float>(),
            .channels = channels,
            .mail_size = 0,
            .slots_in_flight = std::min(kBytesInFlight / (2 * kStrips * channels), kSlots),
            .stage_count = 0,
            .norm = {1 / static_cast<float>(channels), op.stages.front().layer.epsilon, false},
            .stages = {}};
  for (const DecodeStage& stage : op.stages) {
    const DecodeLayer& layer = stage.layer;
    p.stages[p.stage_count++] = {
        layer.weight.as<bf16>(),        layer.bias.as<bf16>(),
        layer.norm_weight.as<float>(),  layer.norm_bias.as<float>(),
        stage.cache.as<bf16>(),         static_cast<int>(layer.weight.size() / channels / kStrips),
        layer.weight.cols() > channels, layer.gelu};
    // Each stage but the last passes on its output, and that of its attention.
    if (&stage != &op.stages.back())
      p.mail_size += static_cast<int>(layer.weight.rows()) + (stage.cache ? channels : 0);
  }
  p.mail = launch.scratch<bf16>(p.mail_size);
  auto* kernel = decode_kernel<kRowWarps>;
  if (channels <= 5 * kWarp * kW) kernel = decode_kernel<5>;
  if (channels <= 3 * kWarp * kW) kernel = decode_kernel<3>;
  launch(kernel, {launch.multiprocessors(), kThreads, sizeof(Shared), Start::kAllAtOnce}, p);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kHopper, {variant("hopper", streamed,
                                         {"norm_weight", "norm_bias", "bias", "epsilon", "gelu",
                                          "cache", "heads", "head_size"})});
});

}  // namespace
}  // namespace kiln::cuda::hopper
