// Decoding reads each weight once for a handful of rows, in kernels so short that waiting for the
// one before takes as long as the work. So a kernel starts at once, copies its weights to shared
// memory while its predecessors still run, and only then waits for its input.

#include <cuda_pipeline_primitives.h>

#include "cuda/gelu.cuh"
#include "cuda/reduce.cuh"

namespace kiln::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr int kW = kPackWidth<bf16>;
constexpr int kMostRows = 8;
constexpr int kTileOutputs = 8;  // The n of the tensor cores' 16 × 8 × 16 product.
constexpr int kMostTiles = kThreads / (kMostRows * kTileOutputs);  // A thread for each result.
constexpr int kChunk = 32;  // Inputs that a warp takes at a time: four lanes of one pack.
using P = Pack<bf16, kW>;

struct Problem {
  const bf16 *x, *branch, *weight, *bias;
  const float *norm_weight, *norm_bias;
  bf16* sum;
  GradRef y;
  int rows, inputs, outputs, tiles;
  bool gelu;

  [[nodiscard]] __host__ __device__ int weight_packs() const {
    return tiles * kTileOutputs * inputs / kW;
  }
  [[nodiscard]] __host__ __device__ int input_packs() const { return rows * inputs / kW; }
  [[nodiscard]] __host__ __device__ int results() const { return tiles * rows * kTileOutputs; }
};

/// Calls `body(slot, chunk)` for this thread's packs of a tile. Each thread has slots of its own,
/// so no barrier stands between the copy and its use.
template <class Body>
__device__ void for_own_packs(const Problem& p, int tile, const Body& body) {
  const int chunks = p.inputs / kChunk;
#pragma unroll 4
  for (auto chunk = static_cast<int>(threadIdx.x / kWarp); chunk < chunks; chunk += kWarps) {
    body((tile * chunks + chunk) * kWarp + static_cast<int>(threadIdx.x % kWarp), chunk);
  }
}

/// Within a warp, lane 4g + t holds pack t of a chunk, for output g and for row g.
__device__ int lane_group() { return static_cast<int>(threadIdx.x % kWarp / 4); }
__device__ int lane_pack() { return static_cast<int>(threadIdx.x % 4); }

__device__ void start_copying_weights(const Problem& p, int first_output, P* slots) {
  for (int tile = 0; tile < p.tiles; ++tile) {
    const int64_t output = min(first_output + tile * kTileOutputs + lane_group(), p.outputs - 1);
    const bf16* from = p.weight + output * p.inputs + lane_pack() * kW;
    for_own_packs(p, tile, [&](int slot, int chunk) {
      __pipeline_memcpy_async(slots + slot, from + chunk * kChunk, sizeof(P));
    });
  }
  __pipeline_commit();
}

/// Each block normalises the rows for itself, with one pack for each thread.
__device__ void await_and_normalise(const Problem& p, P* input) {
  const int c = static_cast<int>(threadIdx.x) * kW;
  const bool active = c < p.inputs;
  const auto weight = Pack<float, kW>::load(p.norm_weight + (active ? c : 0));
  const auto bias = Pack<float, kW>::load(p.norm_bias + (active ? c : 0));
  const float share = 1 / static_cast<float>(p.inputs);
  await_previous_kernel();
  for (int at = c; at - c < p.rows * p.inputs; at += p.inputs) {
    Floats<kW> x = active ? P::load(p.x + at).floats() : Floats<kW>{};
    if (active && p.branch != nullptr) {
      x += P::load(p.branch + at).floats();
      if (blockIdx.x == 0) P::of(x).store(p.sum + at);
      x = P::of(x).floats();
    }
    float total = 0;
    for (const float value : x.at) total += value;
    const float mean = block_reduce<Add>(total) * share;
    float squares = 0;
    for (const float value : x.at) squares += (value - mean) * (value - mean);
    const float rstd = rsqrtf(block_reduce<Add>(active ? squares : 0) * share + kNormEpsilon);
#pragma unroll
    for (int j = 0; j < kW; ++j) x[j] = (x[j] - mean) * rstd * weight[j] + bias[j];
    if (active) input[at / kW] = P::of(x);
  }
}

__device__ void await_and_copy(const Problem& p, P* input) {
  await_previous_kernel();
  for (auto i = static_cast<int>(threadIdx.x); i < p.input_packs(); i += kThreads) {
    __pipeline_memcpy_async(input + i, p.x + i * kW, sizeof(P));
  }
  __pipeline_commit();
}

/// sums[0..1] += row g of x times outputs 2t and 2t + 1. The sum over k may go in any order, so a
/// pack's words serve as the fragments as they lie. The product's rows 8 to 15 are left at 0.
__device__ void multiply_add(Floats<4>& sums, const P& x, const P& weight) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%5}, "
        "{%7,%8}, {%0,%1,%2,%3};"
        : "+f"(sums.at[0]), "+f"(sums.at[1]), "+f"(sums.at[2]), "+f"(sums.at[3])
        : "r"(x.words[i]), "r"(0U), "r"(x.words[i + 1]), "r"(weight.words[i]),
          "r"(weight.words[i + 1]));
  }
}

__global__ void __launch_bounds__(kThreads, 5) staged_kernel(Problem p) {
  release_next_kernel();
  P* slots = shared_memory<P>();
  P* input = slots + p.weight_packs();
  auto* partial = reinterpret_cast<float*>(input + p.input_packs());  // (warps, results)
  const int first_output = static_cast<int>(blockIdx.x) * p.tiles * kTileOutputs;
  start_copying_weights(p, first_output, slots);

  // Results are numbered by tile, row and output.
  const auto result = static_cast<int>(threadIdx.x);
  const int output =
      first_output + result / (p.rows * kTileOutputs) * kTileOutputs + result % kTileOutputs;
  const bool stores = result < p.results() && output < p.outputs;
  const bf16 bias = stores && p.bias != nullptr ? p.bias[output] : bf16{0.0F};
  if (p.norm_weight != nullptr) {
    await_and_normalise(p, input);
  } else {
    await_and_copy(p, input);
  }
  __pipeline_wait_prior(0);
  __syncthreads();

  const bool has_row = lane_group() < p.rows;
  const P* own_input = input + lane_group() * (p.inputs / kW) + lane_pack();
  for (int tile = 0; tile < p.tiles; ++tile) {
    Floats<4> sums{};
    for_own_packs(p, tile, [&](int slot, int chunk) {
      multiply_add(sums, has_row ? own_input[chunk * (kChunk / kW)] : P{}, slots[slot]);
    });
    const int at = (tile * p.rows + lane_group()) * kTileOutputs + 2 * lane_pack();
    if (has_row)
      Pack<float, 2>::of({sums[0], sums[1]})
          .store(partial + threadIdx.x / kWarp * p.results() + at);
  }
  __syncthreads();
  if (!stores) return;
  float y = bias;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) y += partial[warp * p.results() + result];
  p.y.put(int64_t{result / kTileOutputs % p.rows} * p.outputs + output, p.gelu ? gelu<bf16>(y) : y);
}

bool staged(Launch& launch, const DecodeLinear& op) {
  const int64_t inputs = op.x.cols();
  if (op.x.dtype() != DType::kBF16 || op.x.rows() > kMostRows || inputs % kChunk != 0 ||
      (op.norm_weight && inputs > kThreads * kW) ||
      !all_aligned(op.x, op.branch, op.norm_weight, op.norm_bias, op.weight, op.sum)) {
    return false;
  }
  // About a block for each multiprocessor, but small enough that the next kernel's fit beside it.
  constexpr int64_t kBlockBytes = 52 << 10;
  const int64_t all_tiles = ceil_div(op.y.cols(), kTileOutputs);
  const int64_t tiles = std::clamp<int64_t>(std::min(ceil_div(all_tiles, launch.multiprocessors()),
                                                     kBlockBytes / (kTileOutputs * inputs * 2)),
                                            1, kMostTiles);
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  const Problem p{op.x.as<bf16>(),
                  op.branch.as<bf16>(),
                  op.weight.as<bf16>(),
                  op.bias.as<bf16>(),
                  op.norm_weight.as<float>(),
                  op.norm_bias.as<float>(),
                  op.sum.as<bf16>(),
                  GradRef::of(op.y, false),
                  narrow(op.x.rows()),
                  narrow(inputs),
                  narrow(op.y.cols()),
                  narrow(tiles),
                  op.gelu};
  const int64_t shared_bytes =
      (p.weight_packs() + p.input_packs()) * int64_t{sizeof(P)} + kWarps * p.results() * 4;
  if (shared_bytes > launch.shared_limit()) return false;
  launch.prefer_shared_memory(staged_kernel);
  launch(staged_kernel, {ceil_div(all_tiles, tiles), kThreads, shared_bytes, Start::kEarly}, p);
  return true;
}

}  // namespace

Variants decode_matmul_variants() { return {variant("staged", staged)}; }

}  // namespace kiln::cuda
