// The MLP's matmuls in FP8, with GELU or its gradient, and the next cast, in the epilogue. Of a
// warp's four buffers, the first two take turns with slabs of `pre`. The rest make the cast's
// tiles.

#include "cuda/hopper/gemm_fp8.cuh"
#include "cuda/hopper/mlp.cuh"

namespace kiln::cuda::hopper {
namespace {

struct LinearEpilogue {
  CUtensorMap y;
  ProductScales scales;
  const uint32_t* bias_pairs;
  int cols;

  __device__ void prefetch(const GemmTile& /*tile*/) const {}

  template <class Body>
  __device__ void for_each_slab(const GemmTile& tile, GemmSums& sums, const Body& body) const {
    for_each_biased_slab(tile, sums, scales.inverse(), bias_pairs, cols, body);
  }

  __device__ void finish(const GemmTile& tile, GemmSums& sums) const {
    for_each_slab(tile, sums, [&](int index, Coordinates at, const Slab& slab) {
      write_slab<kWarpBuffers - 1>(slab, y, at,
                                   tile.buffer(static_cast<int>(tile.turn) * kSlabs + index));
    });
  }
};

struct GeluEpilogue {
  LinearEpilogue linear;
  CastTiles cast;

  __device__ void prefetch(const GemmTile& /*tile*/) const {}

  __device__ void finish(const GemmTile& tile, GemmSums& sums) const {
    const float factor = cast.ref.scale->factor;
    float largest = 0;
    linear.for_each_slab(tile, sums, [&](int index, Coordinates at, const Slab& pre) {
      write_slab<3>(pre, linear.y, at,
                    tile.buffer(index % 2));  // `write_cast` has waited for this buffer.
      float values[2 * Slab::kPairs];
      pre.widen(values);
#pragma unroll
      for (float& value : values) value = gelu<bf16>(value);
      const float of_slab = write_cast<DType::kE4M3, 1>(cast, tile, index, at, values, factor);
      if (at.row < cast.ref.rows) largest = fmaxf(largest, of_slab);  // Beyond, it is the bias's.
    });
    cast.ref.report(largest);
  }
};

struct GeluBackwardEpilogue {
  CUtensorMap pre;
  CastTiles cast;
  ProductScales scales;
  PartialSums dbias;

  __device__ void prefetch(const GemmTile& tile) const {
    fetch_slab(pre, tile, 0, 0);
    fetch_slab(pre, tile, 1, 1);
    if (lane_index() != 0) return;
#pragma unroll
    for (int slab = 2; slab < kSlabs; ++slab)
      bring_tile_to_l2(pre, tile.slab(slab % kGemmHalves, slab / kGemmHalves));
  }

  /// The scales are powers of two, so the sums keep theirs until the end.
  __device__ void finish(const GemmTile& tile, GemmSums& sums) const {
    const float inverse = scales.inverse();
    const float factor = inverse * cast.ref.scale->factor;
    float largest = 0;
    float2 totals[kGemmChunks];
#pragma unroll
    for (int chunk = 0; chunk < kGemmChunks; ++chunk) {
      ColumnSums columns;
#pragma unroll
      for (int half = 0; half < kGemmHalves; ++half) {
        const int slab = chunk * kGemmHalves + half;
        float* values = sums[half] + chunk * 2 * Slab::kPairs;
        tile.loaded[slab].wait(tile.turn);
        apply_gelu_slope(values, Slab::load(tile.buffer(slab % 2)));
        columns.add(values);
        largest = fmaxf(largest, write_cast<DType::kE5M2, 0>(
                                     cast, tile, slab, tile.slab(half, chunk), values, factor));
        if (slab + 2 < kSlabs) fetch_slab(pre, tile, slab + 2, slab % 2);
      }
      const float2 total = columns.total();
      totals[chunk] = {total.x * inverse, total.y * inverse};
    }
    cast.ref.report(largest * inverse);
    store_column_sums(dbias, tile, totals);
  }
};

LinearEpilogue linear_epilogue(const Fp8Product& product, const Tensor& bias, const Tensor& y) {
  return {tensor_map(y, kWarpRows), ProductScales::of(product),
          static_cast<const uint32_t*>(bias.data()), static_cast<int>(y.cols())};
}

/// Fewer tiles than multiprocessors would leave some idle, so those cases go to cuBLASLt.
bool fp8_matmul(Launch& launch, const Fp8Matmul& op) {
  const int64_t tiles = gemm_tile_rows(op.y.rows()) * ceil_div(op.y.cols(), kGemmCols);
  if (tiles < launch.multiprocessors() || !fp8_gemm_can_take(launch, op.product, op.bias, op.y))
    return false;
  const LinearEpilogue epilogue = linear_epilogue(op.product, op.bias, op.y);
  if (op.product.a.dtype() == DType::kE4M3) {
    fp8_gemm<GemmForm<Inner::kAlongRows, DType::kE4M3>>(launch, op.product, epilogue);
  } else {
    fp8_gemm<GemmForm<Inner::kAlongRows, DType::kE5M2>>(launch, op.product, epilogue);
  }
  return true;
}

bool matmul_gelu(Launch& launch, const Fp8MatmulGelu& op) {
  if (!fp8_gemm_can_take(launch, op.product, op.bias, op.pre) || !CastTiles::can_take(op.cast))
    return false;
  fp8_gemm<GemmForm<Inner::kAlongRows, DType::kE4M3>>(
      launch, op.product,
      GeluEpilogue{linear_epilogue(op.product, op.bias, op.pre), CastTiles::of(op.cast)});
  return true;
}

bool matmul_gelu_backward(Launch& launch, const Fp8MatmulGeluBackward& op) {
  if (!fp8_gemm_can_take(launch, op.product, op.pre) || !CastTiles::can_take(op.cast)) return false;
  const PartialSums dbias = make_partial_sums(launch, gemm_tile_rows(op.pre.rows()), op.pre.cols(),
                                              {op.dbias}, op.accumulate);
  fp8_gemm<GemmForm<Inner::kAlongRows, DType::kE5M2>>(
      launch, op.product,
      GeluBackwardEpilogue{tensor_map(op.pre, kWarpRows), CastTiles::of(op.cast),
                           ProductScales::of(op.product), dbias});
  finish_column_sums(launch, dbias);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kHopper,
                 {variant("hopper", matmul_gelu, {"no bias"}),
                  variant("hopper", matmul_gelu_backward, {"no dbias", "accumulate"}),
                  variant("hopper", fp8_matmul, {"bias"})});
});

}  // namespace
}  // namespace kiln::cuda::hopper
