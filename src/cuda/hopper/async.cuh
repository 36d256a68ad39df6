#pragma once

// Hopper's asynchronous copies (TMA) and the barriers in shared memory that they signal.

#include "cuda/kernels/slab.cuh"

namespace kiln::cuda::hopper {

inline bool is_hopper(const Launch& launch) { return launch.gpu().runs_hopper_kernels(); }

/// Describes a tensor, as (batches, rows, cols), for copies of `box_rows` × `box_cols`. What lies
/// outside it reads as 0 and is not written. A tile with rows of 64 bytes has chunk c of row r at
/// c ^ (r/2 mod 4), and one with rows of 32 bytes is not swizzled.
inline CUtensorMap tensor_map(const Tensor& tensor, int box_rows, int64_t batches = 1,
                              int box_cols = kTileCols) {
  const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const bool bytes = size_of(tensor.dtype()) == 1;
  const int64_t row_bytes = box_cols * size_of(tensor.dtype());
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_NONE;
  if (row_bytes == 64) swizzle = CU_TENSOR_MAP_SWIZZLE_64B;
  if (row_bytes == 128) swizzle = CU_TENSOR_MAP_SWIZZLE_128B;
  const cuuint64_t extents[3]{wide(tensor.cols()), wide(tensor.rows() / batches), wide(batches)};
  const cuuint64_t strides[2]{wide(size_of(tensor.dtype()) * tensor.cols()),
                              wide(tensor.bytes() / batches)};
  const cuuint32_t box[3]{static_cast<cuuint32_t>(box_cols), static_cast<cuuint32_t>(box_rows), 1};
  const cuuint32_t steps[3]{1, 1, 1};
  CUtensorMap map{};
  check(driver().encode_tensor_map(
            &map, bytes ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3,
            tensor.data(), extents, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor for TMA");
  return map;
}

/// Completes a phase when its arrivals and the bytes that it was told to expect are in.
class Barrier {
 public:
  __device__ void init(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  /// One arrival for the whole warp.
  __device__ void arrive_as_warp() {
    __syncwarp();
    if (lane_index() == 0) arrive();
  }
  /// Arrives at this barrier's twin in a block of the cluster.
  __device__ void arrive_in_block(uint32_t block) {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
        "r"(block)
        : "memory");
  }
  __device__ void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  /// Waits for the phase with this number. Only its parity counts, and phase −1 is complete.
  __device__ void wait(uint32_t phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra again; }" ::"r"(address()),
        "r"(phase & 1U)
        : "memory");
  }
  [[nodiscard]] __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

/// The barriers of a ring of buffers. Both sides count their turns from 0.
template <int Slots>
class Ring {
 public:
  __device__ void init(uint32_t producers, uint32_t consumers) {
    for (Barrier& barrier : full_) barrier.init(producers);
    for (Barrier& barrier : empty_) barrier.init(consumers);
  }
  __device__ static uint32_t slot(uint32_t turn) { return turn % Slots; }
  __device__ Barrier& full(uint32_t turn) { return full_[slot(turn)]; }
  __device__ Barrier& empty(uint32_t turn) { return empty_[slot(turn)]; }
  __device__ void wait_full(uint32_t turn) { full(turn).wait(turn / Slots); }
  __device__ void wait_empty(uint32_t turn) { empty(turn).wait(turn / Slots - 1); }

 private:
  Barrier full_[Slots];
  Barrier empty_[Slots];
};

/// By all threads of a cluster, before any of them uses a barrier that one has initialised.
__device__ inline void sync_cluster_after_init() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::
          : "memory");
}

/// Makes this thread's writes to shared memory visible to TMA and to the tensor cores.
__device__ inline void publish_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

struct Coordinates {
  int col, row;
  int batch = 0;
};

__device__ inline void load_tile(uint32_t to, const CUtensorMap& map, Coordinates at,
                                 Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(at.batch), "r"(done.address())
      : "memory");
}

__device__ inline void bring_tile_to_l2(const CUtensorMap& map, Coordinates at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(at.col), "r"(at.row), "r"(at.batch));
}

/// Into both blocks of a cluster of two, with one read.
__device__ inline void load_tile_for_pair(uint32_t to, const CUtensorMap& map, Coordinates at,
                                          Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(at.batch), "r"(done.address()), "h"(uint16_t{3})
      : "memory");
}

__device__ inline void load_bytes(uint32_t to, const void* from, uint32_t bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(done.address())
      : "memory");
}

/// For bytes that are read once. L2 lets them go before anything else.
__device__ inline void stream_bytes(uint32_t to, const void* from, uint32_t bytes, Barrier& done) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], policy; }" ::"r"(to),
      "l"(from), "r"(bytes), "r"(done.address())
      : "memory");
}

// Each store is a group of its own, for the waits below.

__device__ inline void store_tile(const CUtensorMap& map, Coordinates at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.col), "r"(at.row), "r"(at.batch), "r"(from)
      : "memory");
}

__device__ inline void store_bytes(void* to, uint32_t from, uint32_t bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;" ::
          "l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

__device__ inline void add_floats(float* to, uint32_t from, uint32_t bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
      "cp.async.bulk.commit_group;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

/// Waits until all but this thread's latest `Pending` stores have read their shared memory.
template <int Pending>
__device__ void wait_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}
__device__ inline void wait_stores_written() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

/// A warpgroup that only copies hands its registers to those that multiply.
template <int Count>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace kiln::cuda::hopper
