// A decoding matmul for a batch. A block takes a group of 16 or 32 rows and a share of the outputs.
// Its warps split the inputs, and keep theirs in registers while a round of tiles passes through
// the ring. So no block waits for another's sums, and the weights start to come before the inputs
// do.

#include "cuda/kernels/decode_adapter.cuh"
#include "cuda/kernels/decode_outputs.cuh"
#include "cuda/kernels/decode_rows.cuh"
#include "ops/matmul.h"
#include "ops/mixed_adapters.h"

namespace kiln::cuda {
namespace {

using P = Bf16Pack;
constexpr int kW = kPackWidth<bf16>;
/// The rows of one product. A block's group has one or two such slices.
constexpr int kSliceRows = 16;
/// The most tiles in a round. Each then has a warp that finishes it.
constexpr int kRoundTiles = kRingWarps;
/// Of the ring, in stages of bf16. With one slice's sums, that is within any card's 99 KiB.
template <class Format>
constexpr int kDepth = RingStage<Format>::kScaled ? 3 : 4;

using WarpSums = float4[kRingWarps][kRoundTiles][kWarp];

struct Problem {
  const P* x;
  int rows, slices;  ///< Of a group.
  WeightRows weights;
  DecodeOutputs out;
  AdapterProblem adapter;
};

// Lane 4g + t has the sums of a tile's outputs 2t and 2t + 1, for the rows g and g + 8.
__device__ int row_in_tile(int sum) { return lane_index() / 4 + sum / 2 * 8; }
__device__ int output_in_tile(int sum) { return lane_index() % 4 * 2 + sum % 2; }

struct Share {
  __device__ static Share of(const Problem& p, const WeightRows& w, int block, int slices) {
    const int size = slices * kSliceRows;
    const int groups = (p.rows + size - 1) / size;
    const int first_row = block % groups * size;
    const int first_output = block / groups * w.share;
    return {first_row, min(size, p.rows - first_row), first_output,
            min(first_output + w.share, w.outputs)};
  }
  /// Its `rows` may be too many, or none.
  [[nodiscard]] __device__ Share slice(int index) const {
    return {first_row + index * kSliceRows, rows - index * kSliceRows, first_output, end_output};
  }

  int first_row, rows, first_output, end_output;
};

/// Gives a tile's sums their bias and the adapter's term, and stores them. It fetches what it needs
/// when it is made.
class TileEnd {
 public:
  TileEnd() = default;
  __device__ TileEnd(const Problem& p, const Share& share, int first_output)
      : first_output_(first_output) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int output = first_output + output_in_tile(i);
      bias_[i] = output < share.end_output ? p.out.bias_at(p.weights.row_of(output)) : 0;
    }
    if (p.adapter.blocks == 0) return;
    const AdapterRow b = row_of_b(p, share);
#pragma unroll
    for (int i = 0; i < kEarlyChunks; ++i) early_[i] = b.pack_at(own_pack(i) * kW);
  }

  /// `low_rank` has the share's rows of x · aᵀ.
  __device__ void store(const Problem& p, const Share& share, Floats<4> sums,
                        const P* low_rank) const {
    Floats<4> term{};
    const int packs = p.adapter.packs;
    const auto add = [&](int chunk, const P& b) {
      const auto of_row = [&](int row) {
        return own_pack(chunk) < packs && row < share.rows ? low_rank[row * packs + own_pack(chunk)]
                                                           : P{};
      };
      RowChunk::of(of_row(row_in_tile(0)), of_row(row_in_tile(2))).multiply(term, b);
    };
#pragma unroll
    for (int i = 0; i < kEarlyChunks; ++i) {
      if (i * kChunkPacks < packs) add(i, early_[i]);
    }
#pragma unroll 1
    for (int i = kEarlyChunks; i * kChunkPacks < packs; ++i)
      add(i, row_of_b(p, share).pack_at(own_pack(i) * kW));
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += bias_[i % 2] + p.adapter.scale * term[i];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int output = first_output_ + output_in_tile(i);
      if (row_in_tile(i) < share.rows && output < share.end_output && (i % 2 == 0 || !p.out.gated))
        p.out.store(share.first_row + row_in_tile(i), output, sums[i], sums[i | 1]);
    }
  }

 private:
  static constexpr int kEarlyChunks = 2;

  __device__ static int own_pack(int chunk) { return chunk * kChunkPacks + lane_index() % 4; }
  [[nodiscard]] __device__ AdapterRow row_of_b(const Problem& p, const Share& share) const {
    const int output = first_output_ + lane_index() / 4;
    return output < share.end_output ? p.adapter.row_at(p.weights.row_of(output)) : AdapterRow{};
  }

  int first_output_ = 0;
  float bias_[2]{};
  P early_[kEarlyChunks]{};
};

/// A warp's inputs of one stage after another, straight from L2.
class InputStream {
 public:
  InputStream() = default;
  __device__ InputStream(const Problem& p, const Share& share, const WeightRows& w)
      : last_pack_(w.packs - 1) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      rows_[i] = p.x + int64_t{min(share.first_row + row_in_tile(2 * i), p.rows - 1)} * w.packs;
  }

  __device__ void fetch(int stage) {
#pragma unroll
    for (int i = 0; i < 2 * kWarpChunks; ++i) {
      const int pack = stage * kStageRowPacks + ring_warp() * kWarpPacks + i / 2 * kChunkPacks +
                       lane_index() % 4;
      // Past the row's end, any input serves, since the weights are zeros.
      next_[i] = same_bits<P>(
          __ldcg(reinterpret_cast<const uint4*>(rows_[i % 2] + min(pack, last_pack_))));
    }
  }
  [[nodiscard]] __device__ RowChunk fetched(int chunk) const {
    return RowChunk::of(next_[2 * chunk], next_[2 * chunk + 1]);
  }

 private:
  const P* rows_[2]{};
  int last_pack_ = 0;
  P next_[2 * kWarpChunks]{};
};

/// Leaves each warp's part of the sums for a round's tiles.
template <int Slices, class Ring>
__device__ void multiply_round(const WeightRows& w, Ring& ring, InputStream (&inputs)[Slices],
                               WarpSums* of_warp) {
  const auto fetch = [&](int stage) {
#pragma unroll
    for (InputStream& slice : inputs) slice.fetch(stage);
  };
  Floats<4> sums[kRoundTiles][Slices]{};
  fetch(0);
#pragma unroll 1
  for (int stage = 0; stage < w.tile_stages; ++stage) {
    RowChunk chunks[kWarpChunks * Slices];
#pragma unroll
    for (int i = 0; i < kWarpChunks * Slices; ++i)
      chunks[i] = inputs[i % Slices].fetched(i / Slices);
    if (stage + 1 < w.tile_stages) fetch(stage + 1);
#pragma unroll
    for (int tile = 0; tile < kRoundTiles; ++tile) {
      if (tile >= w.together) break;
      P weights[kWarpChunks];
      ring.take(weights);
#pragma unroll
      for (int i = 0; i < kWarpChunks * Slices; ++i)
        chunks[i].multiply(sums[tile][i % Slices], weights[i / Slices]);
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRoundTiles * Slices; ++i) {
    if (i / Slices < w.together)
      of_warp[i % Slices][ring_warp()][i / Slices][lane_index()] =
          same_bits<float4>(sums[i / Slices][i % Slices]);
  }
}

__device__ Floats<4> total_of_own_tile(const WarpSums& of_warp) {
  Floats<4> total{};
#pragma unroll
  for (const auto& sums : of_warp) total += same_bits<Floats<4>>(sums[ring_warp()][lane_index()]);
  return total;
}

__device__ void send_tile(const Mailbox& mailbox, const Share& share, int first_output,
                          const Floats<4>& sums) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (row_in_tile(i) < share.rows)
      mailbox.send(share.first_row + row_in_tile(i), first_output + output_in_tile(i), sums[i]);
  }
}

/// By the whole block.
__device__ void prefetch_b(const Problem& p, const Share& share) {
  if (p.adapter.blocks == 0) return;
  for (int output = share.first_output + static_cast<int>(threadIdx.x); output < share.end_output;
       output += kRingThreads) {
    if (const bf16* values = p.adapter.row_at(p.weights.row_of(output)).values) bring_to_l2(values);
  }
}

/// Shared memory has the warps' sums, the ring, and then x · aᵀ. With `LowRank`, the block forms a
/// part of that product.
template <class Format, int Slices, bool LowRank>
__device__ void multiply_share(const Problem& p, const WeightRows& w, int block) {
  constexpr int kStages = kDepth<Format> * RingStage<Format>::kPerPlain;
  auto* of_warp = shared_memory<WarpSums>();
  auto* slots = reinterpret_cast<uint8_t*>(of_warp + Slices);
  auto* low_rank = reinterpret_cast<P*>(slots + kStages * RingStage<Format>::kBytes);
  const Share share = Share::of(p, w, block, Slices);
  WeightRing<Format, kStages, true> ring(w, slots, share.first_output, share.end_output);
  ring.fill_all(false);
  if (share.first_row == 0) prefetch_share<kStages>(w, share.first_output, share.end_output);
  InputStream inputs[Slices];
#pragma unroll
  for (int i = 0; i < Slices; ++i) inputs[i] = InputStream(p, share.slice(i), w);
  if constexpr (!LowRank) prefetch_b(p, share);
  await_previous_kernel();
  const Mailbox mailbox(p.adapter);
  for (int round = share.first_output; round < share.end_output;
       round += w.together * kTileOutputs) {
    multiply_round(w, ring, inputs, of_warp);
    if (round == share.first_output) mailbox.pass_turn_on();
    const int own = round + ring_warp() * kTileOutputs;
    const bool has_tile = ring_warp() < w.together && own < share.end_output;
    const TileEnd end = !LowRank && has_tile ? TileEnd(p, share, own) : TileEnd();
    if (!LowRank && round == share.first_output)
      mailbox.receive(share.first_row, share.rows, low_rank);
    __syncthreads();
    if (!has_tile) continue;
    if constexpr (LowRank) {
      send_tile(mailbox, share, own, total_of_own_tile(*of_warp));
    } else {
#pragma unroll
      for (int i = 0; i < Slices; ++i)
        end.store(p, share.slice(i), total_of_own_tile(of_warp[i]),
                  low_rank + i * kSliceRows * p.adapter.packs);
    }
  }
  __pipeline_wait_prior(0);  // The last fills, of zeros, must not outlast the block.
}

template <class Format, int Slices>
__global__ void __launch_bounds__(kRingThreads, 1)
    row_groups_kernel(const __grid_constant__ Problem p) {
  release_next_kernel();
  const auto block = static_cast<int>(blockIdx.x);
  if (block < p.adapter.blocks) {
    multiply_share<Bf16Format, 1, true>(p, p.adapter.a, block);
  } else {
    multiply_share<Format, Slices, false>(p, p.weights, block - p.adapter.blocks);
  }
}

/// A warp ends so many tiles of a product that another kernel has formed.
constexpr int kAdaptedTiles = 2;

/// `product` is x · weightᵀ, and `low_rank` is x · aᵀ.
__global__ void __launch_bounds__(kRingThreads)
    adapt_kernel(const __grid_constant__ Problem p, const bf16* product, const P* low_rank) {
  release_next_kernel();
  const Share share = Share::of(p, p.weights, static_cast<int>(blockIdx.x), 1);
  const auto first_of = [&](int tile) {
    return share.first_output + (tile * kRingWarps + ring_warp()) * kTileOutputs;
  };
  TileEnd ends[kAdaptedTiles];
#pragma unroll
  for (int tile = 0; tile < kAdaptedTiles; ++tile) ends[tile] = TileEnd(p, share, first_of(tile));
  await_previous_kernel();
  Floats<4> sums[kAdaptedTiles];
#pragma unroll
  for (int i = 0; i < 4 * kAdaptedTiles; ++i) {
    const int64_t row = share.first_row + min(row_in_tile(i % 4), share.rows - 1);
    const int output = min(first_of(i / 4) + output_in_tile(i % 4), share.end_output - 1);
    sums[i / 4][i % 4] = product[row * p.weights.outputs + p.weights.row_of(output)];
  }
#pragma unroll
  for (int tile = 0; tile < kAdaptedTiles; ++tile)
    ends[tile].store(p, share, sums[tile], low_rank + share.first_row * p.adapter.packs);
}

/// As few rounds as a share needs, all equally long.
void choose_rounds(WeightRows& w) {
  const int64_t tiles = ceil_div(w.share, kTileOutputs);
  w.together = static_cast<int>(ceil_div(tiles, ceil_div(tiles, kRoundTiles)));
}

int64_t groups_of(const Problem& p) { return ceil_div(p.rows, p.slices * kSliceRows); }

bool takes(const DecodeMatmul& op) {
  return op.x.dtype() == DType::kBF16 && all_aligned(op.x) && AdapterProblem::takes(op) &&
         WeightRows::takes(op.layer.weight, op.quantized, op.x.cols());
}

Problem problem_for(const Launch& launch, const DecodeMatmul& op, int slices) {
  Problem p{.x = static_cast<const P*>(op.x.data()),
            .rows = static_cast<int>(op.x.rows()),
            .slices = slices,
            .weights = {},
            .out = DecodeOutputs::of(op),
            .adapter = AdapterProblem::of(launch, op, ceil_div(op.x.rows(), kSliceRows))};
  const int64_t blocks = launch.multiprocessors() - std::min(p.adapter.blocks, 24);
  p.weights = WeightRows::of(op.layer.weight, op.quantized, op.x.cols(), op.layer.gated,
                             std::max<int64_t>(blocks / groups_of(p), 1));
  choose_rounds(p.weights);
  if (op.adapter) choose_rounds(p.adapter.a);
  return p;
}

/// No format's ring is larger than bf16's.
int64_t shared_bytes(const Problem& p) {
  return p.slices *
             static_cast<int64_t>(sizeof(WarpSums) + sizeof(P) * kSliceRows * p.adapter.packs) +
         int64_t{kDepth<Bf16Format>} * RingStage<Bf16Format>::kBytes;
}

/// Each further group of rows reads the weights anew from L2. That should be at most 20 MiB of
/// bf16.
bool rereads_little(const DecodeMatmul& op, const Problem& p) {
  return (groups_of(p) - 1) * op.outputs() * op.x.cols() <= (10 << 20);
}

/// Otherwise cuBLAS is faster, with what it needs around it.
bool suits_row_groups(const DecodeMatmul& op, const Problem& p) {
  if (op.quantized) return groups_of(p) <= 2 || (p.rows <= 128 && rereads_little(op, p));
  return op.adapter ? p.rows <= 64 && rereads_little(op, p) : p.rows <= kSliceRows;
}

}  // namespace

bool multiply_row_groups(Launch& launch, const DecodeMatmul& op) {
  if (!takes(op)) return false;
  // A larger group halves the reads of the weights, and doubles each block's of the inputs.
  Problem p = problem_for(launch, op, 1);
  if (const Problem wide = problem_for(launch, op, 2);
      !rereads_little(op, p) && shared_bytes(wide) <= launch.shared_limit())
    p = wide;
  if (!suits_row_groups(op, p) || shared_bytes(p) > launch.shared_limit()) return false;
  return dispatch_format(op.quantized.format, [&]<class Format>(Format) {
    auto* kernel = p.slices == 2 ? row_groups_kernel<Format, 2> : row_groups_kernel<Format, 1>;
    launch.prefer_shared_memory(kernel);
    launch(kernel,
           {p.adapter.blocks + groups_of(p) * p.weights.shares(), kRingThreads,
            alone_on_multiprocessor(launch, shared_bytes(p)), Start::kEarly},
           p);
    return true;
  });
}

bool adapt_after_matmul(Launch& launch, const DecodeMatmul& op) {
  // The matmuls of a long prompt are the faster way for the adapter too.
  constexpr int64_t kMostRows = 512;
  const DecodeAdapter& adapter = op.adapter;
  if (!adapter || adapter.a.rows() % kW != 0 || op.x.rows() > kMostRows || !takes(op)) return false;
  Executor& executor = launch.call().executor();
  const auto scratch_for = [&](int64_t cols) {
    return launch.call().scratch(op.x.shape().with(-1, cols), DType::kBF16);
  };
  const Tensor low_rank = scratch_for(adapter.a.rows());
  DecodeMatmul base = op.linear_part(op.x, scratch_for(op.outputs()));
  base.layer.bias = {};
  base.adapter = {};
  executor.run_on_side_stream(Matmul{op.x, adapter.a, {}, low_rank});
  if (adapter.adapters)
    executor.run_on_side_stream(KeepOwnColumns{adapter.adapters, adapter.owners, low_rank});
  executor.run(base);
  executor.join();
  Problem p = problem_for(launch, op, 1);
  p.weights.share = kAdaptedTiles * kRingWarps * kTileOutputs;
  launch(adapt_kernel, {groups_of(p) * p.weights.shares(), kRingThreads, 0, Start::kEarly}, p,
         base.y.as<bf16>(), static_cast<const P*>(low_rank.data()));
  return true;
}

}  // namespace kiln::cuda
