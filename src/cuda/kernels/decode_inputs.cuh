// The few rows of a decoding matmul, which each block brings to its shared memory through any
// norms.
#pragma once

#include <bit>
#include "cuda/kernels/weight_ring.cuh"
#include "ops/decode.h"

namespace kiln::cuda {

struct DecodeInputs {
  const bf16 *x, *branch;
  const float *norm_weight, *norm_bias;
  bf16* sum;
  int rows, packs;  ///< A row of x has so many packs.
  NormSettings norm;
  int row_warps;  ///< The warps that read a row for the norm.
  const float *branch_weight, *multiplier;
  float branch_epsilon;

  static DecodeInputs of(const DecodeMatmul& op) {
    const DecodeLayer& layer = op.layer;
    return {op.x.as<bf16>(),
            op.branch.as<bf16>(),
            layer.norm_weight.as<float>(),
            layer.norm_bias.as<float>(),
            op.sum.as<bf16>(),
            static_cast<int>(op.x.rows()),
            static_cast<int>(op.x.cols() / kPackWidth<bf16>),
            {1 / static_cast<float>(op.x.cols()), layer.epsilon, layer.rms},
            kRingWarps / static_cast<int>(std::bit_ceil(static_cast<unsigned>(op.x.rows()))),
            op.branch_norm.weight.as<float>(),
            op.branch_norm.multiplier.as<float>(),
            op.branch_norm.epsilon};
  }
  static bool takes(const DecodeMatmul& op) {
    const DecodeLayer& layer = op.layer;
    return op.x.dtype() == DType::kBF16 && op.x.rows() <= kMostDecodedRows &&
           all_aligned(op.x, op.branch, layer.norm_weight, layer.norm_bias, op.sum,
                       op.branch_norm.weight) &&
           (!op.branch_norm || !layer.norm_weight || layer.rms);
  }

  /// In shared memory. The padding puts neighbouring rows in different banks.
  [[nodiscard]] __host__ __device__ int row_stride() const { return packs + kChunkPacks; }
  /// Shared memory has x, and then the norms' parameters in fp32.
  [[nodiscard]] __host__ __device__ int shared_packs() const {
    return rows * row_stride() + (norm_weight != nullptr ? 2 * packs : 0) +
           (norm_bias != nullptr ? 2 * packs : 0) + (branch_weight != nullptr ? 2 * packs : 0);
  }
};

/// By the whole block.
__device__ inline void start_copying(Bf16Pack* to, const void* from, int packs) {
#pragma unroll 1
  for (auto i = static_cast<int>(threadIdx.x); i < packs; i += kRingThreads)
    __pipeline_memcpy_async(to + i, static_cast<const Bf16Pack*>(from) + i, sizeof(Bf16Pack));
}

/// Each block normalises the rows for itself. The norm's parameters follow x in shared memory.
template <int Stages>
__device__ void normalise(const DecodeInputs& p, Bf16Pack* x) {
  constexpr int kInFlight = 3;
  __shared__ float2 of_warp[kRingWarps];
  const int row_threads = p.row_warps * kWarp;
  const int row = static_cast<int>(threadIdx.x) / row_threads;
  const int own = static_cast<int>(threadIdx.x) % row_threads;
  const int end = row < p.rows ? p.packs : 0;
  const int base = row * p.packs * kPackWidth<bf16>;
  Bf16Pack* sums = x + row * p.row_stride();
  float2 moments{};
  for (int first = own; first < end; first += kInFlight * row_threads) {
    Bf16Pack skip[kInFlight];
    Bf16Pack branch[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int pack = first + i * row_threads;
      skip[i] = pack < end ? Bf16Pack::load(p.x + base + pack * kPackWidth<bf16>) : Bf16Pack{};
      branch[i] = pack < end && p.branch != nullptr
                      ? Bf16Pack::load(p.branch + base + pack * kPackWidth<bf16>)
                      : Bf16Pack{};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int pack = first + i * row_threads;
      if (pack >= end) break;
      const Bf16Pack sum = sums[pack] = rounded_sum(skip[i], branch[i]);
      if (p.sum != nullptr && blockIdx.x == 0) sum.store(p.sum + base + pack * kPackWidth<bf16>);
      add_moments(moments, sum);
    }
  }
  moments = {warp_reduce<Add>(moments.x), warp_reduce<Add>(moments.y)};
  if (lane_index() == 0) of_warp[ring_warp()] = moments;
  wait_for_all_but<Stages>();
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
__device__ inline void add_normed_branch(const DecodeInputs& p, Bf16Pack* x) {
  __shared__ float of_warp[2][kRingWarps];
  const int row_threads = p.row_warps * kWarp;
  const int row = static_cast<int>(threadIdx.x) / row_threads;
  const int own = static_cast<int>(threadIdx.x) % row_threads;
  const int end = row < p.rows ? p.packs : 0;
  const int base = row * p.packs * kPackWidth<bf16>;
  Bf16Pack* sums = x + row * p.row_stride();
  const auto row_total = [&](float part, float (&parts)[kRingWarps]) {
    part = warp_reduce<Add>(part);
    if (lane_index() == 0) parts[ring_warp()] = part;
    __syncthreads();
    float total = 0;
    for (int other = row * p.row_warps; other < (row + 1) * p.row_warps; ++other)
      total += parts[other];
    return total;
  };
  // The branch is read twice, but a thread keeps its first two packs, which for one row is all.
  const auto branch_at = [&](int pack) {
    return pack < end ? Bf16Pack::load(p.branch + base + pack * kPackWidth<bf16>) : Bf16Pack{};
  };
  const Bf16Pack kept[2]{branch_at(own), branch_at(own + row_threads)};
  for (int pack = own; pack < end; pack += row_threads)
    __pipeline_memcpy_async(sums + pack, p.x + base + pack * kPackWidth<bf16>, sizeof(Bf16Pack));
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
  for_own_packs([&](int /*pack*/, const Bf16Pack& branch) { add_moments(moments, branch); });
  __pipeline_wait_prior(0);
  const float rstd =
      rsqrtf(row_total(moments.y, of_warp[0]) * p.norm.per_channel + p.branch_epsilon);
  const auto* weights = reinterpret_cast<const NormPack*>(x + p.rows * p.row_stride());
  const auto* branch_weights = reinterpret_cast<const NormPack*>(x + p.shared_packs()) - p.packs;
  moments = {};
  for_own_packs([&](int pack, const Bf16Pack& branch) {
    Floats<kPackWidth<bf16>> values = sums[pack].floats();
    const NormPack weight = branch_weights[pack];
#pragma unroll
    for (int i = 0; i < kPackWidth<bf16>; ++i)
      values[i] = (values[i] + branch[i] * rstd * weight[i]) * multiplier;
    const Bf16Pack sum = sums[pack] = Bf16Pack::of(values);
    if (blockIdx.x == 0) sum.store(p.sum + base + pack * kPackWidth<bf16>);
    add_moments(moments, sum);
  });
  if (p.norm_weight == nullptr) return;
  moments.y = row_total(moments.y, of_warp[1]);
#pragma unroll 2
  for (int pack = own; pack < end; pack += row_threads)
    sums[pack] = normalised(sums[pack], moments, p.norm, weights[pack], NormPack{});
}

/// One group of copies, which must come before the ring's.
template <bool NormsBranch>
__device__ void start_copying_parameters(const DecodeInputs& p, Bf16Pack* x) {
  Bf16Pack* parameters = x + p.rows * p.row_stride();
  if (p.norm_weight != nullptr) start_copying(parameters, p.norm_weight, 2 * p.packs);
  if (p.norm_bias != nullptr) start_copying(parameters + 2 * p.packs, p.norm_bias, 2 * p.packs);
  if constexpr (NormsBranch)
    start_copying(x + p.shared_packs() - 2 * p.packs, p.branch_weight, 2 * p.packs);
  __pipeline_commit();
}

/// After the ring's `Stages` have been started. A barrier must follow.
template <int Stages, bool NormsBranch>
__device__ void take_inputs(const DecodeInputs& p, Bf16Pack* x) {
  if constexpr (NormsBranch) {
    add_normed_branch(p, x);
  } else if (p.norm_weight != nullptr) {
    normalise<Stages>(p, x);
  } else {
#pragma unroll 1
    for (int row = 0; row < p.rows; ++row)
      start_copying(x + row * p.row_stride(), p.x + row * p.packs * kPackWidth<bf16>, p.packs);
    __pipeline_commit();
    __pipeline_wait_prior(0);
  }
}

}  // namespace kiln::cuda
