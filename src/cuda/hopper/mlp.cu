// Linear layers with GELU, or its gradient, in the matmul's epilogue.

#include "cuda/hopper/mlp.cuh"

namespace kiln::cuda::hopper {
namespace {

template <bool WithGelu>
struct BiasEpilogue {
  CUtensorMap pre, activated;
  const uint32_t* bias_pairs;
  int cols;

  __device__ void prefetch(const GemmTile& /*tile*/) const {}

  __device__ void finish(const GemmTile& tile, GemmSums& sums) const {
    // Stores go round the buffers, and each waits only for the one that last used its buffer.
    int next = WithGelu ? 0 : static_cast<int>(tile.turn) * kSlabs;
    for_each_biased_slab(tile, sums, 1, bias_pairs, cols, [&](int, Coordinates at, Slab slab) {
      write_slab<kWarpBuffers - 1>(slab, pre, at, tile.buffer(next++));
      if constexpr (WithGelu) {
        // From the rounded value, which is the one that the backward pass will see.
#pragma unroll
        for (uint32_t& pair : slab.pairs) {
          pair = to_bf16_pair(gelu<bf16>(low_of(pair)), gelu<bf16>(high_of(pair)));
        }
        write_slab<kWarpBuffers - 1>(slab, activated, at, tile.buffer(next++));
      }
    });
  }
};

/// Each slab of `pre` is copied to a buffer, where its gradient then replaces it.
struct GeluBackwardEpilogue {
  CUtensorMap pre, dpre;
  PartialSums dbias;

  __device__ void fetch(const GemmTile& tile, int slab) const { fetch_slab(pre, tile, slab, slab); }

  __device__ void prefetch(const GemmTile& tile) const {
#pragma unroll
    for (int slab = 0; slab < kWarpBuffers; ++slab) fetch(tile, slab);
  }

  __device__ void finish(const GemmTile& tile, GemmSums& sums) const {
    float2 totals[kGemmChunks];
#pragma unroll
    for (int chunk = 0; chunk < kGemmChunks; ++chunk) {
      ColumnSums columns;
#pragma unroll
      for (int half = 0; half < kGemmHalves; ++half) {
        const int slab = chunk * kGemmHalves + half;
        float* values = sums[half] + chunk * 2 * Slab::kPairs;
        tile.loaded[slab].wait(tile.turn);
        apply_gelu_slope(values, Slab::load(tile.buffer(slab)));
        columns.add(values);
        write_slab<kWarpBuffers>(Slab::of(values), dpre, tile.slab(half, chunk), tile.buffer(slab));
        if (slab > 0 && slab - 1 + kWarpBuffers < kSlabs) {
          wait_stores_read<1>();
          fetch(tile, slab - 1 + kWarpBuffers);
        }
      }
      totals[chunk] = columns.total();
    }
    store_column_sums(dbias, tile, totals);
  }
};

template <bool WithGelu>
BiasEpilogue<WithGelu> bias_epilogue(const Tensor& pre, const Tensor& activated,
                                     const Tensor& bias) {
  return {tensor_map(pre, kWarpRows), tensor_map(activated, kWarpRows),
          static_cast<const uint32_t*>(bias.data()), static_cast<int>(pre.cols())};
}

bool matmul_with_bias(Launch& launch, const Matmul& op) {
  if (!gemm_can_take(launch, op.x, op.weight, op.bias, op.y)) return false;
  gemm<ForwardGemm>(launch, op.x, op.weight, bias_epilogue<false>(op.y, op.y, op.bias));
  return true;
}

bool input_grad(Launch& launch, const MatmulInputGrad& op) {
  if (!gemm_can_take(launch, op.dy, op.weight, op.dx)) return false;
  gemm<InputGradGemm>(launch, op.dy, op.weight, bias_epilogue<false>(op.dx, op.dx, {}));
  return true;
}

bool matmul_gelu(Launch& launch, const MatmulGelu& op) {
  if (!gemm_can_take(launch, op.x, op.weight, op.bias, op.pre, op.y)) return false;
  gemm<ForwardGemm>(launch, op.x, op.weight, bias_epilogue<true>(op.pre, op.y, op.bias));
  return true;
}

bool matmul_gelu_backward(Launch& launch, const MatmulGeluBackward& op) {
  if (!gemm_can_take(launch, op.dy, op.weight, op.pre, op.dpre)) return false;
  const PartialSums dbias = make_partial_sums(launch, gemm_tile_rows(op.dy.rows()), op.pre.cols(),
                                              {op.dbias}, op.accumulate);
  gemm<InputGradGemm>(
      launch, op.dy, op.weight,
      GeluBackwardEpilogue{tensor_map(op.pre, kWarpRows), tensor_map(op.dpre, kWarpRows), dbias});
  finish_column_sums(launch, dbias);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kHopper,
                 {variant("hopper", matmul_gelu, {"no bias"}),
                  variant("hopper", matmul_gelu_backward, {"no dbias", "accumulate"}),
                  variant("hopper", matmul_with_bias, {"bias"}, Use::kOnRequest),
                  variant("hopper", input_grad, {}, Use::kOnRequest)});
});

}  // namespace
}  // namespace kiln::cuda::hopper
