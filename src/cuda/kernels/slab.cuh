// Matrices for the tensor cores of any card: tiles in shared memory, and slabs in registers. Four
// warps, a warpgroup, share 64 rows.
#pragma once

#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"

namespace kiln::cuda {

inline constexpr int kWarpgroup = 128;
inline constexpr int kWarpRows = 16;
inline constexpr int kInnerStep = 16;

/// Tiles in shared memory have rows of 64 bf16. Their 16-byte chunks are swizzled: chunk c of row r
/// lies at c ^ (r mod 8), which repeats every 1024 bytes.
inline constexpr int kTileCols = 64;
inline constexpr int kRowBytes = 128;
inline constexpr int kSwizzleBytes = 1024;

/// How an operand's inner (summed) dimension lies in its tile.
enum class Inner : uint8_t { kAlongRows, kDownColumns };

/// The kernel's dynamic shared memory, on the boundary that swizzled tiles need.
template <class Layout>
__device__ Layout& shared_layout() {
  extern __shared__ __align__(kSwizzleBytes) uint8_t aligned_shared[];
  return *reinterpret_cast<Layout*>(aligned_shared);
}

template <int Rows>
struct alignas(kSwizzleBytes) SharedTile {
  static constexpr uint32_t kBytes = Rows * kRowBytes;
  uint8_t bytes[kBytes];

  /// Of a row that is a multiple of 8.
  [[nodiscard]] __device__ uint32_t address(int row = 0) const {
    return shared_address(bytes) + row * kRowBytes;
  }
};

__device__ inline uint32_t swizzled(uint32_t tile, int row, int chunk) {
  return tile + row * kRowBytes + (chunk ^ (row % 8)) * 16;
}

/// The shuffle tells the compiler that all lanes agree, so what follows can use uniform registers.
__device__ inline int warp_index() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarp), 0);
}

/// Four 8 × 8 blocks of bf16 from shared memory to four registers of each lane. Each lane names one
/// block's row.
// NOLINTNEXTLINE(readability-non-const-parameter): the PTX writes to it.
__device__ inline void load_blocks(uint32_t* r, uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(row)
               : "memory");
}
// NOLINTNEXTLINE(readability-non-const-parameter): the PTX writes to it.
__device__ inline void load_transposed_blocks(uint32_t* r, uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(row)
               : "memory");
}

/// A warp's 16 × 64 bf16 values, in the layout of a matmul's registers. Pair i holds fp32 results
/// 2i and 2i + 1, and pairs 4s to 4s + 3 are the left operand of inner step s.
struct Slab {
  static constexpr int kPairs = 16;
  static constexpr int kSteps = 4;
  uint32_t pairs[kPairs];

  __device__ static int row_of(int pair) { return lane_index() / 4 + pair % 2 * 8; }
  __device__ static int col_of(int pair) { return pair / 2 * 8 + lane_index() % 4 * 2; }

  __device__ static Slab of(const float* values, float scale = 1) {
    Slab slab;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      slab.pairs[i] = to_bf16_pair(values[2 * i] * scale, values[2 * i + 1] * scale);
    }
    return slab;
  }

  __device__ void widen(float* values) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      values[2 * i] = low_of(pairs[i]);
      values[2 * i + 1] = high_of(pairs[i]);
    }
  }

  [[nodiscard]] __device__ const uint32_t* step(int index) const { return pairs + 4 * index; }

  /// From 16 rows of a tile.
  __device__ static Slab load(uint32_t rows) {
    Slab slab;
#pragma unroll
    for (int s = 0; s < kSteps; ++s) load_blocks(slab.pairs + 4 * s, in_rows(rows, s));
    return slab;
  }

  /// From the 16 columns of a 64-row tile that fall to this warp of its warpgroup.
  __device__ static Slab load_transposed(uint32_t tile, int warp) {
    Slab slab;
#pragma unroll
    for (int s = 0; s < kSteps; ++s)
      load_transposed_blocks(slab.pairs + 4 * s, in_columns(tile, warp, s));
    return slab;
  }

  /// The lane's row of the blocks of step s, in 16 rows of a tile.
  __device__ static uint32_t in_rows(uint32_t rows, int s) {
    return swizzled(rows, lane_index() % 16, 2 * s + lane_index() / 16);
  }
  /// The same in a warp's 16 columns.
  __device__ static uint32_t in_columns(uint32_t tile, int warp, int s) {
    const int lane = lane_index();
    return swizzled(tile, lane % 8 + lane / 16 * 8, 2 * warp + lane / 8 % 2) +
           s * kInnerStep * kRowBytes;
  }
};

}  // namespace kiln::cuda
