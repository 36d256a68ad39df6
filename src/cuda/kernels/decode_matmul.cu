// Decoding reads each weight once for a handful of rows, in kernels so short that waiting for the
// one before takes as long as the work. So a kernel starts at once, fills a ring in shared memory
// with its first weights while its predecessors still run, and only then waits for its input.
//
// Each multiprocessor gets one block, with an even share of the outputs, and has room for the next
// kernel's block beside it.

#include "cuda/kernels/code_ring.cuh"
#include "cuda/kernels/decode_adapter.cuh"
#include "cuda/kernels/decode_inputs.cuh"
#include "cuda/kernels/decode_outputs.cuh"
#include "cuda/kernels/decode_rows.cuh"

namespace kiln::cuda {
namespace {

using P = Bf16Pack;
constexpr int kW = kPackWidth<bf16>;
constexpr int kPackBytes = sizeof(P);
/// With the static part, two such blocks fit on one of Hopper's multiprocessors.
constexpr int64_t kHalfOfShared = 105 << 10;
using WarpSums = float[kRingWarps][kRingThreads];

struct Problem {
  DecodeInputs in;
  WeightRows weights;
  DecodeOutputs out;
  AdapterProblem adapter;
  int round_outputs;  ///< The outputs that are finished together.
};

/// What a block's sums are for.
enum class Role : uint8_t {
  kPlain,
  kAdapted,  ///< They get the term of any adapter.
  kLowRank,  ///< They are x · aᵀ.
};

/// The warps' sums for a round of tiles are added up by a thread for each tile, row and output.
template <Role Kind>
class Result {
 public:
  __device__ Result(const Problem& p, int round_output, int end_output)
      : row_(static_cast<int>(threadIdx.x / kTileOutputs) % p.in.rows),
        output_(round_output +
                static_cast<int>(threadIdx.x / kTileOutputs) / p.in.rows * kTileOutputs +
                static_cast<int>(threadIdx.x % kTileOutputs)),
        is_wanted_(output_ <
                   min(Kind == Role::kLowRank ? (end_output + kW - 1) / kW * kW : end_output,
                       round_output + p.round_outputs)) {
    if (Kind == Role::kLowRank || !is_wanted_) return;
    bias_ = p.out.bias_at(p.weights.row_of(output_));
    if (Kind != Role::kAdapted || p.adapter.blocks == 0) return;
    b_ = p.adapter.row_at(p.weights.row_of(output_));
#pragma unroll
    for (int i = 0; i < kEarlyPacks; ++i) early_[i] = b_.pack_at((b_.first / kW + i) * kW);
  }

  /// `low_rank` is x · aᵀ, in shared memory.
  __device__ void store(const Problem& p, const WarpSums& of_warp, const Mailbox& mailbox,
                        const P* low_rank) const {
    float y = bias_;
#pragma unroll
    for (const auto& sums : of_warp) y += sums[threadIdx.x];
    if constexpr (Kind == Role::kLowRank) {
      if (is_wanted_) mailbox.send(row_, output_, y);
    } else {
      if constexpr (Kind == Role::kAdapted)
        y += p.adapter.scale * term(low_rank + row_ * p.adapter.packs);
      const float next = __shfl_down_sync(kAllLanes, y, 1);
      if (is_wanted_) p.out.store(row_, output_, y, next);
    }
  }

 private:
  static constexpr int kEarlyPacks = Kind == Role::kAdapted ? 2 : 1;

  [[nodiscard]] __device__ float term(const P* low_rank) const {
    float sums[2]{};
    const auto add = [&](int pack, const P& b) {
      const P factors = low_rank[pack];
#pragma unroll
      for (int j = 0; j < kW; ++j) sums[j % 2] += factors[j] * b[j];
    };
    const int first = b_.first / kW;
#pragma unroll
    for (int i = 0; i < kEarlyPacks; ++i) {
      if ((first + i) * kW < b_.end) add(first + i, early_[i]);
    }
#pragma unroll 2
    for (int pack = first + kEarlyPacks; pack * kW < b_.end; ++pack)
      add(pack, b_.pack_at(pack * kW));
    return sums[0] + sums[1];
  }

  int row_, output_;
  bool is_wanted_;
  float bias_ = 0;
  AdapterRow b_{};
  P early_[kEarlyPacks]{};  ///< Its first packs, which are fetched before they are needed.
};

/// As CodeRing, for weights in bf16.
template <int Stages>
class PlainRing : public WeightRing<Bf16Format, Stages> {
 public:
  __device__ PlainRing(const WeightRows& w, const DecodeInputs& in, const P* x, const void* slots,
                       const void* /*scales*/, int first_output, int end_output)
      : WeightRing<Bf16Format, Stages>(w, slots, first_output, end_output), w_(w), in_(in) {
    const P* inputs = x + min(lane_index() / 4, in.rows - 1) * in.row_stride();
    first_input_ = kept(shared_address(inputs + ring_warp() * kWarpPacks + lane_index() % 4));
    last_input_ = kept(shared_address(inputs + w.packs - 1));
  }

  __device__ void fill_all() { WeightRing<Bf16Format, Stages>::fill_all(true); }

  /// The loop counts in the caller's `first`. With one register more in use, ptxas gives a stage's
  /// four copies the same ones, and each copy then waits for the one before.
  __device__ void multiply(int& first, int end, float (&of_warp)[kRingThreads]) {
    float* own_sums = &of_warp[2 * lane_index()];
#pragma unroll 1
    for (; first < end; first += kTileOutputs, own_sums += in_.rows * kTileOutputs) {
      TileSums sums;
#pragma unroll 1
      for (int stage = 0; stage < w_.tile_stages; ++stage) {
        P chunks[kWarpChunks];
        P weights[kWarpChunks];
#pragma unroll
        for (int i = 0; i < kWarpChunks; ++i) {
          const uint32_t offset = (stage * kStageRowPacks + i * kChunkPacks) * kPackBytes;
          // Past the row's end, any input serves, since the weights are zeros.
          chunks[i] = load_shared<P>(min(first_input_ + offset, last_input_));
        }
        this->take(weights);
#pragma unroll
        for (int i = 0; i < kWarpChunks; ++i) sums.add(chunks[i], weights[i]);
      }
      if (lane_index() / 4 < in_.rows) Pack<float, 2>::of(sums.total()).store(own_sums);
    }
  }

 private:
  const WeightRows& w_;
  const DecodeInputs& in_;
  uint32_t first_input_, last_input_;
};

/// Shared memory has the inputs, the ring, x · aᵀ, and then any scales.
template <class Format, int Stages, bool NormsBranch, Role Kind>
__device__ void multiply_share(const Problem& p, const WeightRows& w, int block,
                               WarpSums& of_warp) {
  using Ring =
      std::conditional_t<RingStage<Format>::kScaled, CodeRing<Format, Stages>, PlainRing<Stages>>;
  P* x = shared_memory<P>();
  P* slots = x + p.in.shared_packs();
  P* low_rank = slots + Stages * RingStage<Bf16Format>::kBytes / kPackBytes;
  const int first_output = block * w.share;
  const int end_output = min(first_output + w.share, w.outputs);
  Ring ring(w, p.in, x, slots, low_rank + p.in.rows * p.adapter.packs, first_output, end_output);
  ring.fill_all();
  // A matmul with no norm ends a branch, and after attention memory has nothing else to do.
  if (p.in.norm_weight == nullptr) prefetch_share<Stages>(w, first_output, end_output);
  Result<Kind> result(p, first_output, end_output);

  await_previous_kernel();
  const Mailbox mailbox(p.adapter);
  take_inputs<Stages, NormsBranch>(p.in, x);
  for (int round = first_output;; result = Result<Kind>(p, round, end_output)) {
    __syncthreads();
    const bool is_first = round == first_output;
    if (Kind != Role::kPlain && is_first) mailbox.pass_turn_on();
    const int end = min(round + p.round_outputs, end_output);
    ring.multiply(round, end, of_warp[ring_warp()]);
    if (Kind == Role::kAdapted && is_first) mailbox.receive(0, p.in.rows, low_rank);
    __syncthreads();
    result.store(p, of_warp, mailbox, low_rank);
    if (round >= end_output) break;
  }
  __pipeline_wait_prior(0);  // The last fills, of zeros, must not outlast the block.
}

template <class Format, int Stages, bool NormsBranch, Role Kind>
__global__ void __launch_bounds__(kRingThreads, Kind == Role::kPlain ? 3 : 2)
    staged_kernel(const __grid_constant__ Problem p) {
  __shared__ __align__(8) WarpSums of_warp;
  release_next_kernel();
  start_copying_parameters<NormsBranch>(p.in, shared_memory<P>());
  auto block = static_cast<int>(blockIdx.x);
  if constexpr (Kind == Role::kAdapted) {
    if (block < p.adapter.blocks) {
      multiply_share<Bf16Format, Stages, NormsBranch, Role::kLowRank>(p, p.adapter.a, block,
                                                                      of_warp);
      return;
    }
    block -= p.adapter.blocks;
  }
  multiply_share<Format, Stages, NormsBranch, Kind>(p, p.weights, block, of_warp);
}

int64_t scale_bytes(const WeightRows& w) {
  return w.scales != nullptr ? int64_t{scale_run_bytes(w)} * (w.gated ? 2 : 1) : 0;
}

/// Returns false if the kernel would take more than `limit` bytes of shared memory.
template <class Format, int Depth, Role Kind>
bool launch_within(const Launch& launch, const Problem& p, int64_t limit, bool alone = false) {
  const int64_t bytes = int64_t{kPackBytes} * (p.in.shared_packs() + p.in.rows * p.adapter.packs) +
                        int64_t{Depth} * RingStage<Bf16Format>::kBytes + scale_bytes(p.weights);
  if (bytes > limit) return false;
  auto* kernel = p.in.branch_weight != nullptr ? staged_kernel<Format, Depth, true, Kind>
                                               : staged_kernel<Format, Depth, false, Kind>;
  launch.prefer_shared_memory(kernel);
  launch(kernel,
         {p.adapter.blocks + p.weights.shares(), kRingThreads,
          alone ? alone_on_multiprocessor(launch, bytes) : bytes, Start::kEarly},
         p);
  return true;
}

bool launch_plain(const Launch& launch, const Problem& p, int64_t whole) {
  // Five full stages are no faster than four, and one leaves too few bytes in flight.
  const auto launch_deepest = [&](int64_t limit) {
    return launch_within<Bf16Format, 4, Role::kPlain>(launch, p, limit) ||
           launch_within<Bf16Format, 3, Role::kPlain>(launch, p, limit) ||
           launch_within<Bf16Format, 2, Role::kPlain>(launch, p, limit);
  };
  // Where rows end within a stage, a fifth makes up for the bytes that are missing in flight.
  const bool has_gaps = p.weights.tile_stages > 1 && p.weights.packs % kStageRowPacks != 0;
  // Rows that are too long for half a multiprocessor get a whole one.
  return (has_gaps && launch_within<Bf16Format, 5, Role::kPlain>(
                          launch, p, std::min(kHalfOfShared + 1024, whole))) ||
         launch_deepest(std::min(kHalfOfShared, whole)) || launch_deepest(whole);
}

bool staged(Launch& launch, const DecodeMatmul& op) {
  if (!DecodeInputs::takes(op) || !AdapterProblem::takes(op) ||
      !WeightRows::takes(op.layer.weight, op.quantized, op.x.cols()))
    return false;
  const AdapterProblem adapter = AdapterProblem::of(launch, op, 1);
  // Fewer codes than this take less time than a kernel gains by starting early.
  const bool alone = op.quantized && op.quantized.codes.bytes() >= (2 << 20);
  const auto rows_for = [&](int64_t waves) {
    return WeightRows::of(
        op.layer.weight, op.quantized, op.x.cols(), op.layer.gated,
        waves * launch.multiprocessors() - std::min(adapter.blocks, alone ? 16 : 4));
  };
  // A larger matrix takes more blocks, so that each has room for its scales.
  const int64_t waves = std::max<int64_t>(ceil_div(scale_bytes(rows_for(1)), 32 << 10), 1);
  const int64_t tile = op.quantized ? kPieceOutputs : kTileOutputs;
  const Problem p{DecodeInputs::of(op), rows_for(waves), DecodeOutputs::of(op), adapter,
                  static_cast<int>(kRingThreads / op.x.rows() / tile * tile)};
  const int64_t whole = launch.shared_limit() - (8 << 10);
  if (!op.quantized && !op.adapter) return launch_plain(launch, p, whole);
  if (!op.quantized &&
      launch_within<Bf16Format, 4, Role::kAdapted>(launch, p, std::min(kHalfOfShared, whole)))
    return true;
  return dispatch_format(op.quantized.format, [&]<class Format>(Format) {
    return launch_within<Format, 3, Role::kAdapted>(launch, p, whole, alone);
  });
}

const Registration<Variant> kVariants([] {
  const auto with = [](Variant plain, std::initializer_list<std::string_view> more = {}) {
    plain.handles = {"bias",      "gelu",   "gated",  "factors",  "first_factor",
                     "no weight", "codes",  "scales", "format",   "lora_a",
                     "lora_b",    "places", "scale",  "adapters", "owners"};
    plain.handles.insert(plain.handles.end(), more);
    return plain;
  };
  return in_tier(Tier::kGeneric, {with(variant("staged", staged),
                                       {"branch", "sum", "norm_weight", "norm_bias", "epsilon",
                                        "rms", "branch_weight", "multiplier"}),
                                  with(variant("row_groups", multiply_row_groups)),
                                  with(variant("after_matmul", adapt_after_matmul))});
});

}  // namespace
}  // namespace kiln::cuda
