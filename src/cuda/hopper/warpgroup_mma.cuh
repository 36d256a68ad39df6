#pragma once

#include "cuda/hopper/slab.cuh"
#include "cuda/kernels/tile_pipeline.cuh"

namespace kiln::cuda::hopper {

/// WarpMma's members, by `wgmma`.
struct WarpgroupMma {
  static constexpr int kSharedTiles = 28;
  static constexpr bool kReadsShared = true;

  template <Inner Layout, class Left>
  __device__ static void add(TileSum& d, const Left& a, uint32_t tile) {
    multiply<Layout>(d, a, tile, true);
  }

  template <class Matmuls, class Meanwhile, class... Used>
  __device__ static void run(const Matmuls& matmuls, const Meanwhile& meanwhile, Used&... used) {
    (hold(used), ...);
    begin_matmuls();
    matmuls();
    commit_matmuls();
    meanwhile();
    wait_matmuls<0>();
    (hold(used), ...);
  }

  __device__ static void publish() { publish_shared(); }

 private:
  __device__ static void hold(TileSum& sum) { pin(sum); }
  __device__ static void hold(Slab& slab) { pin(slab.pairs); }
  template <int N>
  __device__ static void hold(TileSum (&sums)[N]) {
#pragma unroll
    for (TileSum& sum : sums) pin(sum);
  }
  template <int N>
  __device__ static void hold(Slab (&slabs)[N]) {
#pragma unroll
    for (Slab& slab : slabs) pin(slab.pairs);
  }
};

}  // namespace kiln::cuda::hopper
