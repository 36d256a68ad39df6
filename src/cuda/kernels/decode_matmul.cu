// Decoding reads each weight once for a handful of rows, in kernels so short that waiting for the
// one before takes as long as the work. So a kernel starts at once, copies its weights to shared
// memory while its predecessors still run, and only then waits for its input.

#include <cuda_pipeline_primitives.h>

#include <bit>

#include "cuda/kernels/decode_matmul.cuh"
#include "cuda/kernels/gelu.cuh"
#include "cuda/kernels/swiglu.cuh"
#include "ops/decode.h"

namespace kiln::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr int kW = kPackWidth<bf16>;
constexpr int kMostRows = 8;
constexpr int kTileOutputs = 8;  // The n of the tensor cores' 16 × 8 × 16 product.
constexpr int kMostTiles = kThreads / (kMostRows * kTileOutputs);  // A thread for each result.
constexpr int kChunk = 32;  // Inputs that a warp takes at a time: four lanes of one pack.
using P = Bf16Pack;

struct Problem {
  const bf16 *x, *branch, *weight, *bias;
  const float *norm_weight, *norm_bias;
  bf16* sum;
  GradRef y;
  int rows, inputs, outputs;
  int tiles,
      width;  ///< A block has `tiles` of `width` outputs, which is less than 8 for long rows.
  bool gelu;
  bool gated;  ///< Then outputs are counted with each gate followed by its value.
  NormSettings norm;
  int row_warps;  ///< Those that read a row for the norm.

  [[nodiscard]] __device__ int64_t weight_row(int output) const {
    return gated ? output / 2 + output % 2 * (outputs / 2) : output;
  }

  [[nodiscard]] __host__ __device__ int weight_packs() const { return tiles * width * inputs / kW; }
  [[nodiscard]] __host__ __device__ int normed_packs() const {
    return norm_weight != nullptr ? rows * inputs / kW : 0;
  }
  [[nodiscard]] __host__ __device__ int results() const { return tiles * rows * kTileOutputs; }
};

/// Within a warp, lane 4g + t holds pack t of a chunk, for output g and for row g.
__device__ int lane_group() { return static_cast<int>(threadIdx.x % kWarp / 4); }
__device__ int lane_pack() { return static_cast<int>(threadIdx.x % 4); }

/// Calls `body(slot, chunk)` for this thread's packs of a tile. Each thread has slots of its own.
template <class Body>
__device__ void for_own_packs(const Problem& p, int tile, const Body& body) {
  const int chunks = p.inputs / kChunk;
#pragma unroll 4
  for (auto chunk = static_cast<int>(threadIdx.x / kWarp); chunk < chunks; chunk += kWarps) {
    body((tile * chunks + chunk) * 4 * p.width + static_cast<int>(threadIdx.x % kWarp), chunk);
  }
}

__device__ void start_copying_weights(const Problem& p, int first_output, P* slots) {
  for (int tile = 0; tile < p.tiles && lane_group() < p.width; ++tile) {
    const int output = min(first_output + tile * p.width + lane_group(), p.outputs - 1);
    const bf16* from = p.weight + p.weight_row(output) * p.inputs + lane_pack() * kW;
    for_own_packs(p, tile, [&](int slot, int chunk) {
      __pipeline_memcpy_async(slots + slot, from + chunk * kChunk, sizeof(P));
    });
  }
  __pipeline_commit();
}

/// A warp's part of one row, with the branch added, goes to shared memory. Returns its Σ x and Σ x².
__device__ float2 read_rows(const Problem& p, P* sums) {
  constexpr int kInFlight = 3;
  const int row_threads = p.row_warps * kWarp;
  const int row = static_cast<int>(threadIdx.x) / row_threads;
  const int end = row < p.rows ? (row + 1) * p.inputs / kW : 0;
  float2 moments{};
  for (int first = row * p.inputs / kW + static_cast<int>(threadIdx.x) % row_threads; first < end;
       first += kInFlight * row_threads) {
    P skip[kInFlight];
    P branch[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int pack = first + i * row_threads;
      skip[i] = pack < end ? P::load(p.x + pack * kW) : P{};
      branch[i] = pack < end && p.branch != nullptr ? P::load(p.branch + pack * kW) : P{};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int pack = first + i * row_threads;
      if (pack >= end) break;
      const P sum = sums[pack] = rounded_sum(skip[i], branch[i]);
      if (p.sum != nullptr && blockIdx.x == 0) sum.store(p.sum + pack * kW);
#pragma unroll
      for (int j = 0; j < kW; ++j) moments = {moments.x + sum[j], moments.y + sum[j] * sum[j]};
    }
  }
  return {warp_reduce<Add>(moments.x), warp_reduce<Add>(moments.y)};
}

/// Each block normalises the rows for itself.
__device__ void await_and_normalise(const Problem& p, P* normed) {
  __shared__ float2 of_warp[kWarps];
  const int own_first = static_cast<int>(threadIdx.x) * kW;
  NormPack weight{};
  NormPack bias{};
  const auto load_parameters = [&](int c) {
    if (c >= p.inputs) return;
    weight = NormPack::load(p.norm_weight + c);
    if (p.norm_bias != nullptr) bias = NormPack::load(p.norm_bias + c);
  };
  load_parameters(own_first);
  if (own_first + kThreads * kW < p.inputs) bring_to_l2(p.norm_weight + own_first + kThreads * kW);

  await_previous_kernel();
  const float2 own = read_rows(p, normed);
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = own;
  __syncthreads();
  for (int c = own_first; c < p.inputs; c += kThreads * kW, load_parameters(c)) {
#pragma unroll 2
    for (int row = 0; row < p.rows; ++row) {
      float2 moments{};
      for (int warp = row * p.row_warps; warp < (row + 1) * p.row_warps; ++warp)
        moments = {moments.x + of_warp[warp].x, moments.y + of_warp[warp].y};
      P& pack = normed[(row * p.inputs + c) / kW];
      pack = normalised(pack, moments, p.norm, weight, bias);
    }
  }
}

/// All threads bring x into L1 at once, where the few lanes that use it then find it.
__device__ void await_and_fetch(const Problem& p) {
  constexpr int kSector = 32 / sizeof(bf16);
  await_previous_kernel();
  uint32_t seen = 0;
#pragma unroll 2
  for (int i = static_cast<int>(threadIdx.x) * kSector; i < p.rows * p.inputs;
       i += kThreads * kSector) {
    seen |= *reinterpret_cast<const uint32_t*>(p.x + i);
  }
  __syncthreads_or(static_cast<int>(seen));  // A use, so that the loads stay.
}

template <bool Normed>
__global__ void __launch_bounds__(kThreads, 4) staged_kernel(Problem p) {
  release_next_kernel();
  P* slots = shared_memory<P>();
  P* normed = slots + p.weight_packs();
  auto* partial = reinterpret_cast<float*>(normed + p.normed_packs());  // (warps, results)
  const int first_output = static_cast<int>(blockIdx.x) * p.tiles * p.width;
  start_copying_weights(p, first_output, slots);

  // Results are numbered by tile, row and output.
  const auto result = static_cast<int>(threadIdx.x);
  const int output =
      first_output + result / (p.rows * kTileOutputs) * p.width + result % kTileOutputs;
  const bool stores = result < p.results() && result % kTileOutputs < p.width && output < p.outputs;
  const int64_t place = int64_t{result / kTileOutputs % p.rows} * p.outputs + output;
  const bf16 bias = stores && p.bias != nullptr ? p.bias[p.weight_row(output)] : bf16{0.0F};
  if constexpr (Normed) {
    await_and_normalise(p, normed);
    __syncthreads();
  } else {
    await_and_fetch(p);
  }

  __pipeline_wait_prior(0);

  const bool has_row = lane_group() < p.rows;
  const bool has_output = lane_group() < p.width;
  const P* input = (Normed ? normed : reinterpret_cast<const P*>(p.x)) +
                   lane_group() * (p.inputs / kW) + lane_pack();
  for (int tile = 0; tile < p.tiles; ++tile) {
    Floats<4> sums{};
    for_own_packs(p, tile, [&](int slot, int chunk) {
      const P x = has_row ? input[chunk * (kChunk / kW)] : P{};
      const P weight = has_output ? slots[slot] : P{};
#pragma unroll
      for (int i = 0; i < 4; i += 2)
        multiply_add(sums, {{x.words[i], 0, x.words[i + 1], 0}}, weight.words[i],
                     weight.words[i + 1]);
    });
    const int at = (tile * p.rows + lane_group()) * kTileOutputs + 2 * lane_pack();
    if (has_row)
      Pack<float, 2>::of({sums[0], sums[1]})
          .store(partial + threadIdx.x / kWarp * p.results() + at);
  }
  __syncthreads();
  float y = bias;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) y += stores ? partial[warp * p.results() + result] : 0;
  const float neighbour = __shfl_down_sync(kAllLanes, y, 1);
  if (!stores) return;
  if (!p.gated) {
    p.y.put(place, p.gelu ? gelu<bf16>(y) : y);
  } else if (output % 2 == 0) {
    p.y.put(place / 2, SwigluPoint<bf16>(y, neighbour).y());
  }
}

bool staged(Launch& launch, const DecodeMatmul& op) {
  const DecodeLayer& layer = op.layer;
  const int64_t inputs = op.x.cols();
  if (op.x.dtype() != DType::kBF16 || op.x.rows() > kMostRows || inputs % kChunk != 0 ||
      !all_aligned(op.x, op.branch, layer.norm_weight, layer.norm_bias, layer.weight, op.sum)) {
    return false;
  }
  // About a block for each multiprocessor, but small enough that the next kernel's fit beside it.
  // A block reads all of x, so the long rows of the plain matmuls repay a larger one.
  const auto knob = [](const char* name, int otherwise) { const char* v = getenv(name); return v ? atoi(v) : otherwise; };
  const int64_t block_bytes = (layer.norm_weight ? knob("K_NB", 52) : knob("K_PB", 104)) << 10;

  const int64_t outputs = layer.weight.rows();
  const int64_t unit = layer.gated ? 2 : 1;  // A gate and its value stay together.
  const int64_t most = std::min(ceil_div(outputs / unit, launch.multiprocessors()),
                                std::max<int64_t>(block_bytes / (2 * inputs * unit), 1));
  const int64_t tiles = std::min<int64_t>(ceil_div(most * unit, kTileOutputs), kMostTiles);
  const int64_t width = std::min<int64_t>(unit * ceil_div(most, tiles), kTileOutputs);
  // With blocks in several waves, each one's own norm of many rows costs more than a kernel for it.
  const int64_t blocks = ceil_div(outputs, tiles * width);
  if (layer.norm_weight && op.x.rows() * inputs > knob("K_NR", 4096) && blocks > 2 * launch.multiprocessors())
    return false;

  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  const Problem p{op.x.as<bf16>(),
                  op.branch.as<bf16>(),
                  layer.weight.as<bf16>(),
                  layer.bias.as<bf16>(),
                  layer.norm_weight.as<float>(),
                  layer.norm_bias.as<float>(),
                  op.sum.as<bf16>(),
                  GradRef::of(op.y, false),
                  narrow(op.x.rows()),
                  narrow(inputs),
                  narrow(outputs),
                  narrow(tiles),
                  narrow(width),
                  layer.gelu,
layer.gated,
                  {1 / static_cast<float>(inputs), layer.epsilon, layer.rms},
kWarps / static_cast<int>(std::bit_ceil(static_cast<unsigned>(op.x.rows())))};
  const int64_t shared_bytes =
      (p.weight_packs() + p.normed_packs()) * int64_t{sizeof(P)} + kWarps * p.results() * 4;
  if (shared_bytes > launch.shared_limit()) return false;
  auto* kernel = layer.norm_weight ? staged_kernel<true> : staged_kernel<false>;
  launch.prefer_shared_memory(kernel);
  launch(kernel, {blocks, kThreads, shared_bytes, Start::kEarly}, p);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kGeneric,
      {variant("staged", staged,
               {"branch", "sum", "norm_weight", "norm_bias", "bias", "epsilon", "rms", "gelu", "gated"})});
});

}  // namespace
}  // namespace kiln::cuda
