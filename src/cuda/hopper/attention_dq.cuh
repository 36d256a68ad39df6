#pragma once

// The warps of attention's backward pass that form the queries' gradient and add its parts up.

#include "cuda/hopper/attention_backward.cuh"

namespace kiln::cuda::hopper::attention {

/// Where a completed part's two casts lie in its buffer.
inline constexpr uint32_t kDqRowsTile = Tile::kBytes;
inline constexpr uint32_t kDqColumnsTile = kDqRowsTile + CastTiles::kBytes;

template <class Shared, bool Casts>
class DqWarp {
 public:
  __device__ DqWarp(const BackwardProblem& problem, Shared& shared, int warp)
      : p_(problem), s_(shared), warp_(warp) {}

  __device__ void run() {
    for (uint32_t turn = 0;; ++turn) {
      const BackwardJob job = s_.jobs.take(turn);
      if (job.first_tile < 0) break;
      s_.key_ring.wait_full(turn);
      if constexpr (Shared::kNarrow) {
#pragma unroll
        for (int half = 0; half < 2; ++half)
          keys_[half] = Slab::load_transposed(s_.k[half][0].address(), warp_);
        s_.key_ring.empty(turn).arrive_as_warp();
      }
      job.for_each_step(p_, [&](int tile, int head) {
        s_.score_ring.wait_full(part_ / Shared::kChunks);
#pragma unroll 1
        for (int chunk = 0; chunk < Shared::kChunks; ++chunk, ++part_)
          form_part(job, tile, head, chunk);
      });
      if constexpr (!Shared::kNarrow) s_.key_ring.empty(turn).arrive_as_warp();
    }
    if constexpr (Casts) p_.cast.ref.report(largest_);
  }

 private:
  static constexpr float kFactor = kScale<Shared::kHeadSize>;

  __device__ void multiply_half(float (&dq)[32], int half, int chunk) const {
    const uint32_t ds = s_.ds[part_ / Shared::kChunks % Shared::kScoreSlots][half].address();
    begin_matmuls();
    if constexpr (Shared::kNarrow) {
      multiply<Inner::kDownColumns>(dq, keys_[half], ds, half > 0);
    } else {
      multiply<Inner::kDownColumns>(dq, s_.k[half][chunk].address(), ds, half > 0);
    }
    commit_matmuls();
  }

  __device__ void form_part(const BackwardJob& job, int tile, int head, int chunk) {
    float dq[32];  // Transposed: its rows are the head's channels.
    multiply_half(dq, 0, chunk);
    if (tile > job.first_tile) multiply_half(dq, 1, chunk);
    wait_matmuls<0>();
    pin(dq);
    if (chunk == Shared::kChunks - 1) s_.score_ring.empty(part_ / Shared::kChunks).arrive_as_warp();

    s_.dq_ring.empty(part_).wait(part_ / Shared::kAdders);
    auto& buffer = s_.dq[part_ % Shared::kAdders];
    float4* mine = reinterpret_cast<float4*>(buffer.bytes) + threadIdx.x % kWarpgroup;
    if (job.completes(tile)) {
      if (job.rank(p_, tile) > 0) add_earlier_parts(dq, mine);
      store_transposed(Slab::of(dq, kFactor), buffer.address(), warp_);
      if (Shared::kNarrow && p_.dbias.data != nullptr)
        store_sums(dq, job.dbias(p_, tile, head * Shared::kHeadSize));
      if constexpr (Casts) cast(buffer.address());
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        mine[i * kWarpgroup] = {dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]};
      }
    }
    publish_shared();
    s_.dq_ring.full(part_).arrive_as_warp();
  }

  /// The adder has put their total in the buffer, which is free afterwards.
  __device__ static void add_earlier_parts(float (&dq)[32], const float4* earlier) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float4 total = earlier[i * kWarpgroup];
      dq[4 * i] += total.x;
      dq[4 * i + 1] += total.y;
      dq[4 * i + 2] += total.z;
      dq[4 * i + 3] += total.w;
    }
    named_barrier(3, kWarpgroup);
  }

  __device__ void store_sums(const float (&dq)[32], float* dbias) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float sum = 0;
#pragma unroll
      for (int i = 2 * r; i < 32; i += 4) sum += dq[i] + dq[i + 1];
      sum = warp_reduce<Add, 4>(sum) * kFactor;
      if (lane_index() % 4 == 0) dbias[warp_ * kWarpRows + Slab::row_of(r)] = sum;
    }
  }

  /// Reads the completed tile back the right way round, and casts it into the buffer's second half.
  __device__ void cast(uint32_t buffer) {
    named_barrier(3, kWarpgroup);
    float values[32];
    Slab::load(buffer + warp_ * kWarpRows * kRowBytes).widen(values);
    largest_ = fmaxf(largest_,
                     CastTiles::stage<DType::kE5M2>(values, p_.cast.ref.scale->factor, warp_,
                                                    buffer + kDqRowsTile, buffer + kDqColumnsTile));
  }

  const BackwardProblem& p_;
  Shared& s_;
  int warp_;
  uint32_t part_ = 0;
  float largest_ = 0;
  Slab keys_[2]{};  ///< Kᵀ, only for narrow heads.
};

/// Jobs are drawn in order, so the awaited one is already running and this cannot deadlock.
__device__ inline void await_parts(const int* parts_added, int count) {
  for (int seen = 0; seen < count;) {
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(parts_added) : "memory");
  }
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

template <bool Casts, class Shared>
__device__ void add_dq_part(const BackwardProblem& p, Shared& s, const BackwardJob& job, int tile,
                            int head, uint32_t part) {
  const auto chunk = static_cast<int>(part % Shared::kChunks);
  const uint32_t buffer = s.dq[part % Shared::kAdders].address();
  Barrier& ready = s.dq_ring.empty(part);
  if (!job.completes(tile)) ready.arrive();
  const int index = job.tile_index(p, tile, head) * Shared::kChunks + chunk;
  float* total = p.dq + int64_t{index} * (kPartBytes / 4);
  const int rank = job.rank(p, tile);
  await_parts(p.parts_added + index, rank);
  if (job.completes(tile)) {
    ready.arrive_expecting(rank > 0 ? kPartBytes : 0);
    if (rank > 0) load_bytes(buffer, total, kPartBytes, ready);
    s.dq_ring.wait_full(part);
    const int column = head * Shared::kHeadSize + chunk * kTileCols;
    if constexpr (Casts) {
      job.store_cast(p, tile, column, buffer + kDqRowsTile, buffer + kDqColumnsTile);
    } else {
      store_tile(p.dqkv_tiles, {column, tile * kQueries, job.batch}, buffer);
    }
    wait_stores_read<0>();
    return;
  }
  s.dq_ring.wait_full(part);
  if (rank == 0) {
    store_bytes(total, buffer, kPartBytes);
  } else {
    add_floats(total, buffer, kPartBytes);
  }
  wait_stores_written();
  asm volatile(
      "fence.proxy.async.global; st.release.gpu.global.b32 [%0], %1;" ::"l"(p.parts_added + index),
      "r"(rank + 1)
      : "memory");
}

/// Each adder is a warp with a buffer of its own.
template <bool Casts, class Shared>
__device__ void add_dq_parts(const BackwardProblem& p, Shared& s, uint32_t adder) {
  uint32_t part = 0;
  for (uint32_t turn = 0;; ++turn) {
    const BackwardJob job = s.jobs.take(turn);
    if (job.first_tile < 0) break;
    job.for_each_step(p, [&](int tile, int head) {
#pragma unroll 1
      for (int chunk = 0; chunk < Shared::kChunks; ++chunk, ++part) {
        if (part % Shared::kAdders == adder && lane_index() == 0)
          add_dq_part<Casts>(p, s, job, tile, head, part);
        __syncwarp();
      }
    });
  }
  wait_stores_written();
}

}  // namespace kiln::cuda::hopper::attention
