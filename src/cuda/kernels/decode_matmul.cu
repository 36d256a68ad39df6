// Decoding reads each weight once for a handful of rows, in kernels so short that waiting for the
// one before takes as long as the work. So a kernel starts at once, fills a ring in shared memory
// with its first weights while its predecessors still run, and only then waits for its input.
//
// Each multiprocessor gets one block, with an even share of the outputs, and has room for the next
// kernel's block beside it. A block takes its outputs a tile of eight at a time. Its warps split
// the inputs, and each keeps its own part of the ring full.

#include <cuda_pipeline_primitives.h>

#include <bit>

#include "cuda/kernels/decode_matmul.cuh"
#include "cuda/kernels/gelu.cuh"
#include "cuda/kernels/swiglu.cuh"
#include "ops/decode.h"

namespace kiln::cuda {
namespace {

using P = Bf16Pack;
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr int kW = kPackWidth<bf16>;
constexpr int kMostRows = 8;
/// A stage of the ring has so many packs of each of a tile's weight rows for each warp.
constexpr int kWarpPacks = 16;
/// While a kernel waits for its turn. With more, the running kernel's reads queue behind them.
constexpr int kEarlyStagesInFlight = 1;
constexpr int kChunks = kWarpPacks / kChunkPacks;
constexpr int kPackBytes = sizeof(P);
constexpr int kStageRowPacks = kWarps * kWarpPacks;
constexpr int kStageBytes = kTileOutputs * kStageRowPacks * kPackBytes;

struct Problem {
  const bf16 *x, *branch, *weight, *bias;
  const float *norm_weight, *norm_bias;
  bf16* sum;
  GradRef y;
  int rows, packs;  ///< A row of x has so many packs.
  int outputs;
  int share;          ///< The outputs of a block.
  int round_outputs;  ///< The outputs that are finished together.
  int tile_stages;
  bool gelu;
  bool gated;  ///< Then outputs are counted with each gate followed by its value.
  NormSettings norm;
  int row_warps;  ///< The warps that read a row for the norm.
  const float *branch_weight, *multiplier;
  float branch_epsilon;
  const bf16* factors;  ///< From the first that is used.
  int factor_stride;

  [[nodiscard]] __device__ int weight_row(int output) const {
    return gated ? output / 2 + output % 2 * (outputs / 2) : output;
  }
  /// In shared memory. The padding puts neighbouring rows in different banks.
  [[nodiscard]] __host__ __device__ int row_stride() const { return packs + kChunkPacks; }
  /// Shared memory has x, the norms' parameters in fp32, and then the ring.
  [[nodiscard]] __host__ __device__ int packs_before_ring() const {
    return rows * row_stride() + (norm_weight != nullptr ? 2 * packs : 0) +
           (norm_bias != nullptr ? 2 * packs : 0) + (branch_weight != nullptr ? 2 * packs : 0);
  }
};

__device__ int warp() { return static_cast<int>(threadIdx.x / kWarp); }

/// By the whole block.
__device__ void start_copying(P* to, const void* from, int packs) {
#pragma unroll 1
  for (auto i = static_cast<int>(threadIdx.x); i < packs; i += kThreads)
    __pipeline_memcpy_async(to + i, static_cast<const P*>(from) + i, sizeof(P));
}

/// A pack's address in shared memory. It passes through an empty asm, so that the compiler keeps it
/// in a register and does not work it out again for each stage.
__device__ uint32_t kept_address(const P* pack) {
  uint32_t address = shared_address(pack);
  asm volatile("" : "+r"(address));
  return address;
}

__device__ P load_shared(uint32_t address) {
  P pack;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.words[0]), "=r"(pack.words[1]), "=r"(pack.words[2]), "=r"(pack.words[3])
               : "r"(address)
               : "memory");
  return pack;
}

/// A warp's part of the ring. A block has too few warps to hide one instruction's wait for another,
/// and an H200's memory delivers a stage in under 1000 cycles. So a stage is one short run with no
/// branch, and its addresses are worked out beforehand.
template <int Stages>
class WeightRing {
 public:
  __device__ WeightRing(const Problem& p, const P* x, int first_output, int end_output)
      : tile_stages_(p.tile_stages),
        row_step_((p.gated ? 1 : 2) * p.packs),
        rows_left_(end_output - first_output - lane_index() / kWarpPacks) {
    // For copying, half a warp takes 256 bytes of every other row.
    const int copied_row = lane_index() / kWarpPacks;
    const int copied_pack = warp() * kWarpPacks + lane_index() % kWarpPacks;
    row_ = reinterpret_cast<const P*>(p.weight) +
           int64_t{p.weight_row(first_output + copied_row)} * p.packs + copied_pack;
    packs_left_ = p.packs - copied_pack;
    const P* own = x + p.packs_before_ring() + warp() * kTileOutputs * kWarpPacks;
    // Odd rows swap neighbouring chunks, so that two rows' packs lie in different banks.
    const auto place = [own](int row, int pack) {
      return kept_address(own + row * kWarpPacks + (pack ^ (row % 2 * kChunkPacks)));
    };
    to_ = place(copied_row, lane_index() % kWarpPacks);
    // For multiplying, lane 4g + t has pack t of each chunk, for output g and for row g.
    const int g = lane_index() / 4;
    const int t = lane_index() % 4;
    first_chunks_[0] = place(g, t);
    first_chunks_[1] = place(g, kChunkPacks + t);
    const P* inputs = x + min(g, p.rows - 1) * p.row_stride();
    first_input_ = kept_address(inputs + warp() * kWarpPacks + t);
    last_input_ = kept_address(inputs + p.packs - 1);
  }

  /// Starts copying the next stage to the oldest slot. What lies past the end of a row or of the
  /// block's share is not read, and becomes zeros.
  __device__ void fill() {
    const int pack = next_stage_ * kStageRowPacks;
    const int rows = pack < packs_left_ ? rows_left_ : 0;
#pragma unroll
    for (int i = 0; i < kTileOutputs / 2; ++i) {
      copier_.start(to_ + slot_ + 2 * i * kWarpPacks * kPackBytes, row_ + (i * row_step_ + pack),
                    2 * i < rows);
    }
    __pipeline_commit();
    slot_ = slot_ == kLastSlot ? 0 : slot_ + kStageBytes;
    const bool ends_tile = ++next_stage_ == tile_stages_;
    next_stage_ = ends_tile ? 0 : next_stage_;
    rows_left_ -= ends_tile ? kTileOutputs : 0;
    row_ += ends_tile ? kTileOutputs / 2 * row_step_ : 0;
  }

  /// Adds the products of the oldest slot, which has this stage of a tile, and fills it again.
  __device__ void multiply(TileSums& sums, int stage) {
    P inputs[kChunks];
    P weights[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const uint32_t offset = (stage * kStageRowPacks + i * kChunkPacks) * kPackBytes;
      // Past the row's end, any input serves, since the weights are zeros.
      inputs[i] = load_shared(min(first_input_ + offset, last_input_));
    }
    __pipeline_wait_prior(Stages - 1);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      weights[i] = load_shared(first_chunks_[i % 2] + slot_ + i / 2 * 2 * kChunkPacks * kPackBytes);
    __syncwarp();
    fill();
#pragma unroll
    for (int i = 0; i < kChunks; ++i) sums.add(inputs[i], weights[i]);
  }

 private:
  static constexpr uint32_t kLastSlot = (Stages - 1) * kStageBytes;

  int tile_stages_;
  int row_step_;    ///< In packs, from one output's weights to those of the next but one.
  int rows_left_;   ///< From this lane's first row of the next tile on.
  const P* row_;    ///< This lane's first pack of that row.
  int packs_left_;  ///< From there to the row's end.
  int next_stage_ = 0;
  uint32_t slot_ = 0;  ///< The oldest, in bytes from the first.
  // These are addresses in shared memory. Those in the ring are for its first slot.
  uint32_t to_;               ///< Where this lane copies its first pack of a stage.
  uint32_t first_chunks_[2];  ///< Its packs of the first two chunks of weights, for multiplying.
  uint32_t first_input_;      ///< Its pack of x for the first chunk.
  uint32_t last_input_;       ///< The last pack of that row of x.
  WeightCopier copier_;
};

/// Each block normalises the rows for itself. The norm's parameters follow x in shared memory.
template <int Stages>
__device__ void normalise(const Problem& p, P* x) {
  constexpr int kInFlight = 3;
  __shared__ float2 of_warp[kWarps];
  const int row_threads = p.row_warps * kWarp;
  const int row = static_cast<int>(threadIdx.x) / row_threads;
  const int own = static_cast<int>(threadIdx.x) % row_threads;
  const int end = row < p.rows ? p.packs : 0;
  const int base = row * p.packs * kW;
  P* sums = x + row * p.row_stride();
  float2 moments{};
  for (int first = own; first < end; first += kInFlight * row_threads) {
    P skip[kInFlight];
    P branch[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int pack = first + i * row_threads;
      skip[i] = pack < end ? P::load(p.x + base + pack * kW) : P{};
      branch[i] = pack < end && p.branch != nullptr ? P::load(p.branch + base + pack * kW) : P{};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int pack = first + i * row_threads;
      if (pack >= end) break;
      const P sum = sums[pack] = rounded_sum(skip[i], branch[i]);
      if (p.sum != nullptr && blockIdx.x == 0) sum.store(p.sum + base + pack * kW);
      add_moments(moments, sum);
    }
  }
  moments = {warp_reduce<Add>(moments.x), warp_reduce<Add>(moments.y)};
  if (lane_index() == 0) of_warp[warp()] = moments;
  __pipeline_wait_prior(Stages);
  __syncthreads();
  moments = {};
  for (int other = row * p.row_warps; other < (row + 1) * p.row_warps; ++other)
    moments = {moments.x + of_warp[other].x, moments.y + of_warp[other].y};
  const auto* weights = reinterpret_cast<const NormPack*>(x + p.rows * p.row_stride());
#pragma unroll kInFlight
  for (int pack = own; pack < end; pack += row_threads) {
    sums[pack] = normalised(sums[pack], moments, p.norm, weights[pack],
                            p.norm_bias != nullptr ? weights[p.packs + pack] : NormPack{});
  }
}

/// As `normalise`, after a branch that has a norm of its own. Both norms are RMSNorms.
__device__ void add_normed_branch(const Problem& p, P* x) {
  __shared__ float of_warp[2][kWarps];
  const int row_threads = p.row_warps * kWarp;
  const int row = static_cast<int>(threadIdx.x) / row_threads;
  const int own = static_cast<int>(threadIdx.x) % row_threads;
  const int end = row < p.rows ? p.packs : 0;
  const int base = row * p.packs * kW;
  P* sums = x + row * p.row_stride();
  const auto row_total = [&](float part, float (&parts)[kWarps]) {
    part = warp_reduce<Add>(part);
    if (lane_index() == 0) parts[warp()] = part;
    __syncthreads();
    float total = 0;
    for (int other = row * p.row_warps; other < (row + 1) * p.row_warps; ++other)
      total += parts[other];
    return total;
  };
  // The branch is read twice, but a thread keeps its first two packs, which for one row is all.
  const auto branch_at = [&](int pack) {
    return pack < end ? P::load(p.branch + base + pack * kW) : P{};
  };
  const P kept[2]{branch_at(own), branch_at(own + row_threads)};
  for (int pack = own; pack < end; pack += row_threads)
    __pipeline_memcpy_async(sums + pack, p.x + base + pack * kW, sizeof(P));
  __pipeline_commit();
  const float multiplier = p.multiplier != nullptr ? *p.multiplier : 1;
  const auto for_own_packs = [&](const auto& body) {
    if (own < end) body(own, kept[0]);
    if (own + row_threads < end) body(own + row_threads, kept[1]);
#pragma unroll 2
    for (int pack = own + 2 * row_threads; pack < end; pack += row_threads)
      body(pack, branch_at(pack));
  };
  float2 moments{};
  for_own_packs([&](int /*pack*/, const P& branch) { add_moments(moments, branch); });
  __pipeline_wait_prior(0);
  const float rstd =
      rsqrtf(row_total(moments.y, of_warp[0]) * p.norm.per_channel + p.branch_epsilon);
  const auto* weights = reinterpret_cast<const NormPack*>(x + p.rows * p.row_stride());
  const auto* branch_weights =
      reinterpret_cast<const NormPack*>(x + p.packs_before_ring()) - p.packs;
  moments = {};
  for_own_packs([&](int pack, const P& branch) {
    Floats<kW> values = sums[pack].floats();
    const NormPack weight = branch_weights[pack];
#pragma unroll
    for (int i = 0; i < kW; ++i)
      values[i] = (values[i] + branch[i] * rstd * weight[i]) * multiplier;
    const P sum = sums[pack] = P::of(values);
    if (blockIdx.x == 0) sum.store(p.sum + base + pack * kW);
    add_moments(moments, sum);
  });
  if (p.norm_weight == nullptr) return;
  moments.y = row_total(moments.y, of_warp[1]);
#pragma unroll 2
  for (int pack = own; pack < end; pack += row_threads)
    sums[pack] = normalised(sums[pack], moments, p.norm, weights[pack], NormPack{});
}

/// The warps' sums for a round of tiles are added up by a thread for each tile, row and output.
class Result {
 public:
  __device__ Result(const Problem& p, int round_output, int end_output)
      : row_(static_cast<int>(threadIdx.x / kTileOutputs) % p.rows),
        output_(round_output +
                static_cast<int>(threadIdx.x / kTileOutputs) / p.rows * kTileOutputs +
                static_cast<int>(threadIdx.x % kTileOutputs)),
        is_wanted_(output_ < min(end_output, round_output + p.round_outputs)),
        bias_(is_wanted_ && p.bias != nullptr ? p.bias[p.weight_row(output_)] : bf16{0.0F}) {}

  __device__ void store(const Problem& p, const float (&of_warp)[kWarps][kThreads]) const {
    float y = bias_;
#pragma unroll
    for (const auto& sums : of_warp) y += sums[threadIdx.x];
    const float neighbour = __shfl_down_sync(kAllLanes, y, 1);
    const int64_t place = int64_t{row_} * p.outputs + output_;
    if (is_wanted_ && p.factors != nullptr) {
      p.y.put(place,
              gelu<bf16>(y) * static_cast<float>(p.factors[row_ * p.factor_stride + output_]));
    } else if (is_wanted_ && !p.gated) {
      p.y.put(place, p.gelu ? gelu<bf16>(y) : y);
    }
    if (is_wanted_ && p.gated && output_ % 2 == 0)
      p.y.put(place / 2, p.gelu ? SwigluPoint<bf16, true>(y, neighbour).y()
                                : SwigluPoint<bf16>(y, neighbour).y());
  }

 private:
  int row_, output_;
  bool is_wanted_;
  bf16 bias_;
};

/// A matmul with no norm ends a branch, and after attention memory has nothing else to do. So if
/// all its weights fit L2, it asks for those that its ring has no room for.
template <int Stages>
__device__ void prefetch_rest(const Problem& p, int first_output, int end_output) {
  constexpr int kLinePacks = 128 / kPackBytes;
  constexpr int kMostShareBytes = 128 << 10;
  if (p.norm_weight != nullptr || p.gated || p.share * p.packs > kMostShareBytes / kPackBytes)
    return;
  const P* own = reinterpret_cast<const P*>(p.weight) + int64_t{first_output} * p.packs;
  const int in_ring = Stages / p.tile_stages * kTileOutputs * p.packs;
  for (int pack = in_ring + static_cast<int>(threadIdx.x) * kLinePacks;
       pack < (end_output - first_output) * p.packs; pack += kThreads * kLinePacks)
    bring_to_l2(own + pack);
}

template <int Stages, bool NormsBranch>
__global__ void __launch_bounds__(kThreads, 3) staged_kernel(const __grid_constant__ Problem p) {
  __shared__ __align__(8) float of_warp[kWarps][kThreads];
  release_next_kernel();
  P* x = shared_memory<P>();
  P* parameters = x + p.rows * p.row_stride();
  if (p.norm_weight != nullptr) start_copying(parameters, p.norm_weight, 2 * p.packs);
  if (p.norm_bias != nullptr) start_copying(parameters + 2 * p.packs, p.norm_bias, 2 * p.packs);
  if constexpr (NormsBranch)
    start_copying(x + p.packs_before_ring() - 2 * p.packs, p.branch_weight, 2 * p.packs);
  __pipeline_commit();
  const int first_output = static_cast<int>(blockIdx.x) * p.share;
  const int end_output = min(first_output + p.share, p.outputs);
  WeightRing<Stages> ring(p, x, first_output, end_output);
#pragma unroll 1
  for (int slot = 0; slot < Stages; ++slot) {
    if (slot >= kEarlyStagesInFlight) __pipeline_wait_prior(kEarlyStagesInFlight - 1);
    ring.fill();
  }
  prefetch_rest<Stages>(p, first_output, end_output);
  Result result(p, first_output, end_output);

  await_previous_kernel();
  if constexpr (NormsBranch) {
    add_normed_branch(p, x);
  } else if (p.norm_weight != nullptr) {
    normalise<Stages>(p, x);
  } else {
#pragma unroll 1
    for (int row = 0; row < p.rows; ++row)
      start_copying(x + row * p.row_stride(), p.x + row * p.packs * kW, p.packs);
    __pipeline_commit();
    __pipeline_wait_prior(0);
  }

  for (int round = first_output;; result = Result(p, round, end_output)) {
    __syncthreads();
    float* own_sums = &of_warp[warp()][2 * lane_index()];
    const int end = min(round + p.round_outputs, end_output);
#pragma unroll 1
    for (; round < end; round += kTileOutputs, own_sums += p.rows * kTileOutputs) {
      TileSums sums;
#pragma unroll 1
      for (int stage = 0; stage < p.tile_stages; ++stage) ring.multiply(sums, stage);
      if (lane_index() / 4 < p.rows) Pack<float, 2>::of(sums.total()).store(own_sums);
    }
    __syncthreads();
    result.store(p, of_warp);
    if (round >= end_output) break;
  }
  __pipeline_wait_prior(0);  // The last fills, of zeros, must not outlast the block.
}

bool staged(Launch& launch, const DecodeMatmul& op) {
  const DecodeLayer& layer = op.layer;
  const int64_t inputs = op.x.cols();
  if (op.x.dtype() != DType::kBF16 || op.x.rows() > kMostRows || inputs % (kChunkPacks * kW) != 0 ||
      !all_aligned(op.x, op.branch, layer.norm_weight, layer.norm_bias, layer.weight, op.sum,
                   op.branch_norm.weight) ||
      (op.branch_norm && layer.norm_weight && !layer.rms)) {
    return false;
  }
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  const int64_t outputs = layer.weight.rows();
  // A gate and its value stay together.
  const int64_t share = round_up(ceil_div(outputs, launch.multiprocessors()), layer.gated ? 2 : 1);
  const Problem p{
      .x = op.x.as<bf16>(),
      .branch = op.branch.as<bf16>(),
      .weight = layer.weight.as<bf16>(),
      .bias = layer.bias.as<bf16>(),
      .norm_weight = layer.norm_weight.as<float>(),
      .norm_bias = layer.norm_bias.as<float>(),
      .sum = op.sum.as<bf16>(),
      .y = GradRef::of(op.y, false),
      .rows = narrow(op.x.rows()),
      .packs = narrow(inputs / kW),
      .outputs = narrow(outputs),
      .share = narrow(share),
      .round_outputs = narrow(kThreads / kTileOutputs / op.x.rows() * kTileOutputs),
      .tile_stages = narrow(ceil_div(inputs / kW, kStageRowPacks)),
      .gelu = layer.gelu,
      .gated = layer.gated,
      .norm = {1 / static_cast<float>(inputs), layer.epsilon, layer.rms},
      .row_warps = kWarps / static_cast<int>(std::bit_ceil(static_cast<unsigned>(op.x.rows()))),
      .branch_weight = op.branch_norm.weight.as<float>(),
      .multiplier = op.branch_norm.multiplier.as<float>(),
      .branch_epsilon = op.branch_norm.epsilon,
      .factors = op.factors.as<bf16>() + op.first_factor,
      .factor_stride = op.factors ? narrow(op.factors.cols()) : 0};
  const int64_t bytes_before_ring = int64_t{kPackBytes} * p.packs_before_ring();
  const auto launch_within = [&]<int Stages>(Constant<Stages>, int64_t limit) {
    const int64_t bytes = bytes_before_ring + int64_t{Stages} * kStageBytes;
    if (bytes > limit) return false;
    auto* kernel = op.branch_norm ? staged_kernel<Stages, true> : staged_kernel<Stages, false>;
    launch.prefer_shared_memory(kernel);
    launch(kernel, {ceil_div(outputs, share), kThreads, bytes, Start::kEarly}, p);
    return true;
  };
  // Five full stages are no faster than four, and one leaves too few bytes in flight.
  const auto launch_deepest = [&](int64_t limit) {
    return launch_within(Constant<4>(), limit) || launch_within(Constant<3>(), limit) ||
           launch_within(Constant<2>(), limit);
  };
  // With the static part, two blocks of 105 KiB fit on one of Hopper's multiprocessors. Rows that
  // are too long for that get a whole one.
  const int64_t whole = launch.shared_limit() - (8 << 10);
  // Where rows end within a stage, a fifth makes up for the bytes that are missing in flight.
  const bool has_gaps = p.tile_stages > 1 && p.packs % kStageRowPacks != 0;
  return (has_gaps && launch_within(Constant<5>(), std::min<int64_t>(106 << 10, whole))) ||
         launch_deepest(std::min<int64_t>(105 << 10, whole)) || launch_deepest(whole);
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("staged", staged,
                                          {"branch", "sum", "norm_weight", "norm_bias", "bias",
                                           "epsilon", "rms", "gelu", "gated", "branch_weight",
                                           "multiplier", "factors", "first_factor"})});
});

}  // namespace
}  // namespace kiln::cuda
