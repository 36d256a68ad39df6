#pragma once

// What the kernels that run a whole DecodeModel share. Each has a block on each multiprocessor.
//
// A matmul can start only when all blocks have ended the one before, and with a kernel for each,
// memory idles meanwhile. Here one thread of each block streams its share of every matrix into a
// ring, as far ahead as the ring allows, and the others, the workers, take the matmuls in turn.
// Activations pass between blocks through mailboxes.

#include <cooperative_groups.h>

#include "cuda/hopper/async.cuh"
#include "cuda/hopper/mailbox.cuh"
#include "cuda/kernels/decode_attention.cuh"
#include "cuda/kernels/decode_matmul.cuh"
#include "ops/decode.h"

namespace kiln::cuda::hopper::chain {

inline constexpr int kW = kPackWidth<bf16>;
inline constexpr int kWorkers = kAttendingThreads;
inline constexpr int kThreads = kWorkers + kWarp;
inline constexpr int kMostStages = 4 * 48 + 1;  // GPT-2 1.5B's layers, and the head.
inline constexpr int kHeadSize = 64;
inline constexpr int kHeadPacks = kHeadSize / kW;
/// A strip is C weights: a row of most matrices, and a quarter of a long row, as `down` has.
inline constexpr int kStrips = 4;
/// Enough to keep memory busy. With more, the workers' reads queue behind them.
inline constexpr int kBytesInFlight = 40 << 10;

/// A matmul. Its input is the latest mailbox, and its output the next.
struct Stage {
  const bf16 *weight, *bias;
  const float *norm_weight, *norm_bias;  ///< With these, the input is added to the residual stream.
  bf16* cache;                           ///< With this, attention follows.
  int outputs;
  bool long_rows, gelu;
};

struct Problem {
  const bf16* x;
  const int32_t* positions;
  bf16* mail;
  float* logits;
  int channels, mail_size, slots_in_flight, stage_count;
  NormSettings norm;
  Stage stages[kMostStages];
};

/// This block's part of so many things.
struct Share {
  __device__ explicit Share(unsigned all)
      : first(static_cast<int>(all * blockIdx.x / gridDim.x)),
        count(static_cast<int>(all * (blockIdx.x + 1) / gridDim.x) - first) {}
  int first, count;
};

__device__ inline void sync_workers() { named_barrier(1, kWorkers); }

/// By all threads of the grid. Each slot of the ring is read by `readers` warps.
template <int Slots>
__device__ void prepare(const Problem& p, Ring<Slots>& ring, int readers) {
  if (threadIdx.x == 0) ring.init(1, readers);
  publish_shared();
  blank(p.mail, p.mail_size);
  cooperative_groups::this_grid().sync();
}

/// Waits until the slot of this turn may be filled. Returns the barrier that counts its bytes.
template <int Slots>
__device__ Barrier& claim_slot(const Problem& p, Ring<Slots>& ring, int turn, uint32_t bytes) {
  ring.wait_empty(turn);
  if (turn >= p.slots_in_flight) ring.wait_full(turn - p.slots_in_flight);
  ring.full(turn).arrive_expecting(bytes);
  return ring.full(turn);
}

struct AttentionMemory {
  Bf16Pack newest[3 * kHeadPacks];
  Mixture<kW> mixtures[kAttendingWarps * kHeadPacks];
};

/// Gives worker c column c of the head's output. `address(which, pack)` is where a pack of the
/// head's query (0), key (1) or value (2) arrives.
template <class Head, class Address>
__device__ float attend_to(const Head& head, AttentionMemory& shared, const Address& address) {
  return attend<bf16>(head, kHeadPacks, shared.mixtures, [&] {
    const auto own = static_cast<int>(threadIdx.x);
    if (own < 3 * kHeadPacks)
      shared.newest[own] = receive(address(own / kHeadPacks, own % kHeadPacks));
    sync_workers();
    const auto* query = reinterpret_cast<const bf16*>(shared.newest);
    return Newest<bf16>{query, query + kHeadSize, query + 2 * kHeadSize};
  });
}

/// Whether a stage's rows are one strip or four, and each head of each row can have a block.
inline bool fits(const DecodeStage& stage, const Tensor& x, int64_t blocks) {
  const DecodeLayer& layer = stage.layer;
  const int64_t inputs = layer.weight.cols();
  const bool attention_fits = stage.shape.head_size == kHeadSize &&
                              stage.shape.query_width() == x.cols() &&
                              x.rows() * stage.shape.heads <= blocks;
  return (inputs == x.cols() || (inputs == kStrips * x.cols() && !layer.norm_weight)) &&
         (!layer.norm_weight || layer.norm_bias) && (!stage.cache || attention_fits) &&
         all_aligned(layer.norm_weight, layer.norm_bias, layer.weight, layer.bias, stage.cache);
}

/// `also_fits` is the kernel's own test of a stage's layer.
template <class Test>
bool fits(const Launch& launch, const DecodeModel& op, const Test& also_fits) {
  const float epsilon = op.stages.front().layer.epsilon;
  return is_hopper(launch) && op.x.dtype() == DType::kBF16 &&
         std::ssize(op.stages) <= kMostStages && rows_are_packed(op.x, op.logits) &&
         std::ranges::all_of(op.stages, [&](const DecodeStage& stage) {
           return (!stage.layer.norm_weight || stage.layer.epsilon == epsilon) &&
                  fits(stage, op.x, launch.multiprocessors()) && also_fits(stage.layer);
         });
}

/// The mailboxes have room for `mail_rows`. The ring has so many `slots`, of `slot_strips` each.
inline Problem problem_of(const Launch& launch, const DecodeModel& op, int mail_rows, int slots,
                          int slot_strips) {
  const auto channels = static_cast<int>(op.x.cols());
  Problem p{.x = op.x.as<bf16>(),
            .positions = op.positions.as<int32_t>(),
            .mail = nullptr,
            .logits = op.logits.as<float>(),
            .channels = channels,
            .mail_size = 0,
            .slots_in_flight = std::min(kBytesInFlight / (2 * slot_strips * channels), slots),
            .stage_count = 0,
            .norm = {1 / static_cast<float>(channels), op.stages.front().layer.epsilon, false},
            .stages = {}};
  for (const DecodeStage& stage : op.stages) {
    const DecodeLayer& layer = stage.layer;
    const auto outputs = static_cast<int>(layer.weight.rows());
    p.stages[p.stage_count++] = {layer.weight.as<bf16>(),        layer.bias.as<bf16>(),
                                 layer.norm_weight.as<float>(),  layer.norm_bias.as<float>(),
                                 stage.cache.as<bf16>(),         outputs,
                                 layer.weight.cols() > channels, layer.gelu};
    // Each stage but the last passes on its output, and that of its attention.
    if (&stage != &op.stages.back())
      p.mail_size += mail_rows * (outputs + (stage.cache ? channels : 0));
  }
  p.mail = launch.scratch<bf16>(p.mail_size);
  return p;
}

/// The variant for several sequences, which decode.cu registers after its own for one.
bool streamed_batch(Launch& launch, const DecodeModel& op);

}  // namespace kiln::cuda::hopper::chain
