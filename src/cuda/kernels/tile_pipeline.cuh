// What a kernel needs to run on tiles of 64 × 64, with any card's tensor cores or with Hopper's.
// It takes the one or the other as a template argument `Mma`.
#pragma once

#include "cuda/kernels/decode_matmul.cuh"
#include "cuda/kernels/slab.cuh"

namespace kiln::cuda {

using SquareTile = SharedTile<kTileCols>;
/// A warp's fp32 share of a product of 64 × 64. Result i lies in Slab's pair i / 2.
using TileSum = float[2 * Slab::kPairs];

/// The matmuls of any card's tensor cores, by `mma.sync`. Hopper's WarpgroupMma has the same
/// members.
struct WarpMma {
  /// What fits in the 99 KiB of the smallest cards.
  static constexpr int kSharedTiles = 12;
  /// Whether `add` also takes its left operand from shared memory.
  static constexpr bool kReadsShared = false;

  /// d += a · tile, or a · tileᵀ, as the layout says.
  template <Inner Layout>
  __device__ static void add(TileSum& d, const Slab& a, uint32_t tile) {
    constexpr bool kAlong = Layout == Inner::kAlongRows;
#pragma unroll
    for (int i = 0; i < Slab::kSteps * 4; ++i) {
      const int step = i / 4;
      const int part = i % 4;  // Of 16 columns of d.
      uint32_t b[4];
      if constexpr (kAlong) {
        load_blocks(b, Slab::in_rows(tile + part * kWarpRows * kRowBytes, step));
      } else {
        load_transposed_blocks(b, Slab::in_rows(tile + step * kInnerStep * kRowBytes, part));
      }
      multiply_add(d + 8 * part, a.step(step), b[0], b[kAlong ? 2 : 1]);
      multiply_add(d + 8 * part + 4, a.step(step), b[kAlong ? 1 : 2], b[3]);
    }
  }

  /// Runs `matmuls`, which may call nothing but `add`, and beside them `meanwhile`. `used` lists
  /// all sums and slabs that the matmuls touch.
  template <class Matmuls, class Meanwhile, class... Used>
  __device__ static void run(const Matmuls& matmuls, const Meanwhile& meanwhile,
                             Used&... /*used*/) {
    meanwhile();
    matmuls();
  }

  /// Comes between a thread's writes to a tile and the barrier after which matmuls read it.
  __device__ static void publish() {}
};

/// For `run`, where there is nothing else to do.
struct Idle {
  __device__ void operator()() const {}
};

/// The rows of a bf16 matrix in global memory from `first` on, as far as `end`.
struct Rows {
  bf16* matrix;
  int64_t stride;
  int first, end;

  [[nodiscard]] __device__ Rows from(int row, int col = 0) const {
    return {matrix + col, stride, first + row, end};
  }
  [[nodiscard]] __device__ bool has(int row) const { return first + row < end; }
  /// A row that it lacks gives the last one.
  [[nodiscard]] __device__ bf16* operator[](int row) const {
    return matrix + min(first + row, end - 1) * stride;
  }
};

/// Starts to copy 16 bytes, or to fill them with zeros.
__device__ inline void fetch_pack(uint32_t to, const void* from, bool exists = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(exists ? 16 : 0)
               : "memory");
}

/// By the whole block. Starts to copy 64 rows to `Tiles` tiles side by side, with zeros past the
/// end.
template <int Tiles, int Threads>
__device__ void fetch_tiles(uint32_t to, const Rows& rows) {
  const auto chunk = static_cast<int>(threadIdx.x % 8);
#pragma unroll
  for (int pass = 0; pass < kTileCols / (Threads / 8); ++pass) {
    const int row = pass * (Threads / 8) + static_cast<int>(threadIdx.x / 8);
    const bf16* from = rows[row] + 8 * chunk;
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile)
      fetch_pack(swizzled(to, row, chunk) + tile * SquareTile::kBytes, from + tile * kTileCols,
                 rows.has(row));
  }
}

/// By the whole block, which must have a thread for each 16 bytes.
template <class Struct>
__device__ void fetch_struct(Struct& to, const Struct* from) {
  if (threadIdx.x < sizeof(Struct) / 16)
    fetch_pack(shared_address(&to) + 16 * threadIdx.x,
               reinterpret_cast<const uint4*>(from) + threadIdx.x);
}

__device__ inline void commit_fetches() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until all but the block's latest `Pending` committed groups of fetches have arrived.
template <class Mma, int Pending = 0>
__device__ void await_fetches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
  Mma::publish();
  __syncthreads();
}

/// Brings `count` loads through `Slots` buffers in turn. `fetch(index, slot)` starts a load.
template <class Mma, int Slots, class Fetch>
class FetchRing {
 public:
  __device__ FetchRing(int count, const Fetch& fetch) : count_(count), fetch_(fetch) {
#pragma unroll
    for (int index = 0; index + 1 < Slots; ++index) start(index);
  }

  /// By the whole block. Gives up the last load's slot, and returns that of the next once it is in.
  __device__ int await() {
    if constexpr (Slots == 1) {
      __syncthreads();
      start(next_);
    }
    await_fetches<Mma, (Slots > 2 ? Slots - 2 : 0)>();
    return next_++ % Slots;
  }

  /// Fills the slot that was given up. It must follow each `await`.
  __device__ void operator()() const {
    if constexpr (Slots > 1) start(next_ + Slots - 2);
  }

 private:
  __device__ void start(int index) const {
    if (index < count_) fetch_(index, index % Slots);
    commit_fetches();
  }

  int count_;
  int next_ = 0;
  const Fetch& fetch_;
};

/// Four lanes hold a row of each of four 8 × 8 blocks. Lane t of them gets all of block t's.
__device__ inline Bf16Pack whole_row_of_block(const uint32_t* blocks) {
  Bf16Pack row{{blocks[0], blocks[1], blocks[2], blocks[3]}};
  const auto trade = [](uint32_t& low, uint32_t& high, int distance) {
    const bool is_upper = (lane_index() & distance) != 0;
    const uint32_t received = __shfl_xor_sync(kAllLanes, is_upper ? low : high, distance);
    low = is_upper ? received : low;
    high = is_upper ? high : received;
  };
  trade(row.words[0], row.words[1], 1);
  trade(row.words[2], row.words[3], 1);
  trade(row.words[0], row.words[2], 2);
  trade(row.words[1], row.words[3], 2);
  return row;
}

/// To 16 rows of global memory, or with `add` onto them.
__device__ inline void write_rows(const Slab& slab, const Rows& to, bool add = false) {
  const int row = Slab::row_of(lane_index());
#pragma unroll
  for (int s = 0; s < Slab::kSteps; ++s) {
    const Bf16Pack pack = whole_row_of_block(slab.step(s));
    bf16* place = to[row] + s * kInnerStep + lane_index() % 4 / 2 * 8;
    if (to.has(row)) (add ? rounded_sum(Bf16Pack::load(place), pack) : pack).store(place);
  }
}

/// The transpose, to 16 columns of 64 rows.
__device__ inline void write_columns(const Slab& slab, const Rows& to) {
#pragma unroll
  for (int s = 0; s < Slab::kSteps; ++s) {
    uint32_t blocks[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                   : "=r"(blocks[i])
                   : "r"(slab.step(s)[i]));
    const Bf16Pack pack = whole_row_of_block(blocks);
    const int row = s * kInnerStep + lane_index() % 4 / 2 * 8 + lane_index() / 4;
    if (to.has(row)) pack.store(to[row] + lane_index() % 2 * 8);
  }
}

/// From 16 rows of global memory.
__device__ inline Slab read_rows(const Rows& from) {
  Slab slab;
#pragma unroll
  for (int i = 0; i < Slab::kPairs; ++i)
    slab.pairs[i] =
        __ldg(reinterpret_cast<const uint32_t*>(from[Slab::row_of(i)] + Slab::col_of(i)));
  return slab;
}

/// To the 16 rows of a tile from `first_row` on.
__device__ inline void put_rows(const Slab& slab, SquareTile& tile, int first_row) {
#pragma unroll
  for (int i = 0; i < Slab::kPairs; ++i)
    reinterpret_cast<uint32_t*>(tile.bytes + swizzled(0, first_row + Slab::row_of(i),
                                                      i / 2))[lane_index() % 4] = slab.pairs[i];
}

/// Calls body(value, its row in the warp's 16, its column) for each of a lane's results.
template <class Body>
__device__ void for_each_result(TileSum& sum, const Body& body) {
#pragma unroll
  for (int i = 0; i < 2 * Slab::kPairs; ++i)
    body(sum[i], Slab::row_of(i / 2), Slab::col_of(i / 2) + i % 2);
}

/// Calls body(index of a result, the element of `by_column` at its column) for each.
template <class Body>
__device__ void for_each_column(const float (&by_column)[kTileCols], const Body& body) {
#pragma unroll
  for (int first = 0; first < 2 * Slab::kPairs; first += 4) {
    const auto two = Pack<float, 2>::load(by_column + Slab::col_of(first / 2));
#pragma unroll
    for (int i = 0; i < 4; ++i) body(first + i, two[i % 2]);
  }
}

}  // namespace kiln::cuda
