// Up to eight sequences through the whole model, in one kernel, with a paged cache.
//
// A slot of the ring holds one strip for each of a tile's eight outputs. The warps split the strip
// in chunks of four packs. Lane 4g + t has pack t of row g, which is how the tensor cores want it,
// so the inputs go from the mailbox straight to registers, and the residual stream stays there.
// A mailbox is laid out as (packs, rows), so that a warp reads, and a tile writes, whole lines.

#include <bit>

#include "cuda/hopper/decode_chain.cuh"
#include "cuda/kernels/gelu.cuh"

namespace kiln::cuda::hopper::chain {
namespace {

using P = Bf16Pack;
constexpr int kRows = 8;
constexpr int kWarps = kWorkers / kWarp;
constexpr int kChunks = 2;  // Of a strip, for each warp.
constexpr int kMostPacks = kWarps * kChunks * kChunkPacks;
constexpr int kTileResults = kRows * kTileOutputs;
/// The tiles that are finished together, with a worker for each result.
constexpr int kRoundTiles = kWorkers / kTileResults;
constexpr int kSlots = 10;

struct Sequences {
  const int32_t* page_tables;
  int rows, table_width;
  int page_bits;  ///< A page has 2 to this power tokens.
};

struct Shared {
  /// The padding puts neighbouring outputs in different banks.
  P slots[kSlots][kTileOutputs][kMostPacks + kChunkPacks];
  float sums[kWarps][kWorkers];
  float2 moments[kWarps][kRows];
  AttentionMemory attention;
  Ring<kSlots> ring;
};

struct PagedSlots {
  __device__ int operator()(int t) const {
    const int page = __ldg(pages + (t >> page_bits));
    return (page << page_bits) + (t & ((1 << page_bits) - 1));
  }

  const int32_t* pages;
  int page_bits;
};

__device__ int strips_of(const Stage& stage) { return stage.long_rows ? kStrips : 1; }

__device__ void stream_weights(const Problem& p, Shared& shared) {
  const uint32_t bytes = p.channels * sizeof(bf16);
  int turn = 0;
#pragma unroll 1
  for (int stage = 0; stage < p.stage_count; ++stage) {
    const int strips = strips_of(p.stages[stage]);
    const int row_size = strips * p.channels;
    const Share tiles(p.stages[stage].outputs / kTileOutputs);
    const bf16* from = p.stages[stage].weight + int64_t{tiles.first} * kTileOutputs * row_size;
#pragma unroll 1
    for (int tile = 0; tile < tiles.count; ++tile, from += kTileOutputs * row_size) {
#pragma unroll 1
      for (int strip = 0; strip < strips; ++strip, ++turn) {
        Barrier& full = claim_slot(p, shared.ring, turn, kTileOutputs * bytes);
#pragma unroll
        for (int i = 0; i < kTileOutputs; ++i) {
          stream_bytes(shared_address(shared.slots[turn % kSlots][i]),
                       from + i * row_size + strip * p.channels, bytes, full);
        }
      }
    }
  }
}

class Worker {
 public:
  __device__ Worker(const Problem& p, const Sequences& sequences, Shared& shared)
      : p_(p), sequences_(sequences), shared_(shared), packs_(p.channels / kW), outbox_(p.mail) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      skip_[i] = has_input(i) ? P::load(p.x + (row() * packs_ + pack(i)) * kW) : P{};
  }

  __device__ void run() {
    // Each block attends for one head of one row, if there is one left for it.
    const int attended = static_cast<int>(blockIdx.x) % sequences_.rows;
    const int first = static_cast<int>(blockIdx.x) / sequences_.rows * kHeadPacks;
    const int position = p_.positions[attended];
#pragma unroll 1
    for (int i = 0; i < p_.stage_count; ++i) {
      const Stage& stage = p_.stages[i];
      const bool attends = stage.cache != nullptr && first < packs_;
      const PagedSlots slots{sequences_.page_tables + attended * sequences_.table_width,
                             sequences_.page_bits};
      const CachedHead<bf16, PagedSlots> head{stage.cache + first * kW, p_.channels, kHeadSize,
                                              position, slots};
      if (attends) bring_head_to_l2(head);
      multiply(stage, i + 1 == p_.stage_count);
      if (attends) {
        const float y = attend_to(head, shared_.attention, [&](int which, int pack) {
          return inbox_ + place(which * packs_ + first + pack, attended);
        });
        if (own() < kHeadSize) post(outbox_ + place(first + own() / kW, attended) + own() % kW, y);
      }
      if (stage.cache != nullptr) next_mailbox(p_.channels);
    }
  }

 private:
  using Inputs = P[kStrips * kChunks];

  __device__ static int own() { return static_cast<int>(threadIdx.x); }
  __device__ static int row() { return lane_index() / kChunkPacks; }
  __device__ static int pack(int chunk) {
    return (own() / kWarp + chunk * kWarps) * kChunkPacks + own() % kChunkPacks;
  }
  __device__ static int place(int pack, int row) { return (pack * kRows + row) * kW; }
  [[nodiscard]] __device__ bool has_input(int chunk) const {
    return pack(chunk) < packs_ && row() < sequences_.rows;
  }

  __device__ void next_mailbox(int written) {
    inbox_ = outbox_;
    outbox_ += written * kRows;
  }

  __device__ void multiply(const Stage& stage, bool makes_logits) {
    const Share tiles(stage.outputs / kTileOutputs);
    const int result_row = own() % kTileResults / kTileOutputs;
    const int first_output =
        (tiles.first + own() / kTileResults) * kTileOutputs + own() % kTileOutputs;
    const bool has_bias = stage.bias != nullptr && own() < tiles.count * kTileResults;
    const bf16 bias = has_bias ? stage.bias[first_output] : bf16{0.0F};
    Inputs x{};
    if (stage.norm_weight != nullptr) {
      add_and_normalise(stage, x);
    } else if (tiles.count > 0) {
      fetch(x, strips_of(stage));
    }
#pragma unroll 1
    for (int done = 0; done == 0 || done < tiles.count; done += kRoundTiles) {
      const int count = min(tiles.count - done, kRoundTiles);
#pragma unroll 1
      for (int tile = 0; tile < count; ++tile) sum_tile(x, strips_of(stage), tile);
      sync_workers();
      if (own() < count * kTileResults && result_row < sequences_.rows) {
        float y = 0;
#pragma unroll
        for (const auto& sums : shared_.sums) y += sums[own()];
        y += static_cast<float>(bias);
        if (makes_logits) {
          p_.logits[result_row * stage.outputs + first_output + done * kTileOutputs] = y;
        } else {
          post(outbox_ + tiles.first * kTileResults + own(), stage.gelu ? gelu<bf16>(y) : y);
        }
      }
      sync_workers();
    }
    next_mailbox(stage.outputs);
  }

  /// What the lane has no input for becomes zeros.
  template <int Count>
  __device__ void fetch(P (&x)[Count], int strips) const {
#pragma unroll
    for (int i = 0; i < Count; ++i)
      x[i] = i / kChunks < strips && has_input(i % kChunks) ? blank_pack() : P{};
    const bf16* first = inbox_ + place(pack(0), row());
    receive_all(x, [&](int i) {
      return first + place(i / kChunks * packs_ + i % kChunks * kWarps * kChunkPacks, 0);
    });
  }

  /// Each block keeps the residual stream for itself.
  __device__ void add_and_normalise(const Stage& stage, Inputs& x) {
    NormPack weights[kChunks];
    NormPack biases[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      weights[i] = NormPack::load(stage.norm_weight + min(pack(i), packs_ - 1) * kW);
      biases[i] = NormPack::load(stage.norm_bias + min(pack(i), packs_ - 1) * kW);
    }
    P branch[kChunks];
    fetch(branch, inbox_ != nullptr ? 1 : 0);
    float2 moments{};
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      add_moments(moments, skip_[i] = rounded_sum(skip_[i], branch[i]));
    moments = of_row(moments);
    if (own() % kChunkPacks == 0) shared_.moments[own() / kWarp][row()] = moments;
    sync_workers();
    moments = {};
#pragma unroll
    for (int i = 0; i < kWarps; i += kChunkPacks) {
      const float2 part = shared_.moments[i + own() % kChunkPacks][row()];
      moments = {moments.x + part.x, moments.y + part.y};
    }
    moments = of_row(moments);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (pack(i) < packs_) x[i] = normalised(skip_[i], moments, p_.norm, weights[i], biases[i]);
    }
  }

  /// The sum over the four lanes of a row.
  __device__ static float2 of_row(float2 moments) {
    return {warp_reduce<Add, kChunkPacks>(moments.x), warp_reduce<Add, kChunkPacks>(moments.y)};
  }

  /// Leaves this warp's terms of the round's `tile` in shared memory.
  __device__ void sum_tile(const Inputs& x, int strips, int tile) {
    TileSums sums;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if (strip == strips) break;
      shared_.ring.wait_full(turn_);
      const P* weights = shared_.slots[turn_ % kSlots][row()];
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        if (pack(i) < packs_) sums.add(x[strip * kChunks + i], weights[pack(i)]);
      }
      shared_.ring.empty(turn_++).arrive_as_warp();
    }
    Pack<float, 2>::of(sums.total())
        .store(&shared_.sums[own() / kWarp][tile * kTileResults + 2 * lane_index()]);
  }

  const Problem& p_;
  const Sequences& sequences_;
  Shared& shared_;
  int packs_;
  P skip_[kChunks];
  const bf16* inbox_ = nullptr;
  bf16* outbox_;
  uint32_t turn_ = 0;
};

__global__ void __launch_bounds__(kThreads, 1)
    decode_batch_kernel(const __grid_constant__ Problem p,
                        const __grid_constant__ Sequences sequences) {
  auto& shared = shared_layout<Shared>();
  prepare(p, shared.ring, kWarps);
  if (threadIdx.x < kWorkers) {
    Worker(p, sequences, shared).run();
  } else if (threadIdx.x == kWorkers) {
    stream_weights(p, shared);
  }
}

}  // namespace

bool streamed_batch(Launch& launch, const DecodeModel& op) {
  const int64_t channels = op.x.cols();
  // Only the head, which has no bias, may take several rounds.
  const auto has_whole_tiles = [&](const DecodeLayer& layer) {
    const bool is_head = &layer == &op.stages.back().layer && !layer.bias;
    const int64_t outputs = layer.weight.rows();
    return outputs % kTileOutputs == 0 &&
           (is_head || outputs <= int64_t{launch.multiprocessors()} * kRoundTiles * kTileOutputs);
  };
  const Tensor& cache = op.stages.front().cache;
  if (!op.page_tables || !cache || op.x.rows() > kRows || channels > int64_t{kMostPacks} * kW ||
      !fits(launch, op, has_whole_tiles))
    return false;
  const auto page_size = static_cast<uint32_t>(cache.shape()[1]);
  if (!std::has_single_bit(page_size)) return false;
  launch(decode_batch_kernel,
         {launch.multiprocessors(), kThreads, sizeof(Shared), Start::kAllAtOnce},
         problem_of(launch, op, kRows, kSlots, kTileOutputs),
         Sequences{op.page_tables.as<int32_t>(), static_cast<int>(op.x.rows()),
                   static_cast<int>(op.page_tables.cols()), std::countr_zero(page_size)});
  return true;
}

}  // namespace kiln::cuda::hopper::chain
