#pragma once

// The matmul of gemm.cuh on FP8 operands, and the parts of an epilogue that casts its result.

#include "cuda/hopper/cast_tile.cuh"
#include "cuda/hopper/gemm.cuh"

namespace kiln::cuda::hopper {

struct ProductScales {
  const Fp8Scale *a, *b;

  static ProductScales of(const Fp8Product& product) {
    return {static_cast<const Fp8Scale*>(product.a_scale.data()),
            static_cast<const Fp8Scale*>(product.b_scale.data())};
  }
  [[nodiscard]] __device__ float inverse() const { return a->inverse * b->inverse; }
};

/// One of the two pairs of tiles in which a warpgroup stages casts. They lie in the last two of
/// each warp's four buffers.
struct CastBuffers {
  uint32_t rows_tile, columns_tile;

  __device__ static CastBuffers of(const GemmTile& tile, int turn) {
    const int first = tile.warp / 4 * 4 + turn % 2 * 2;
    return {tile.buffers[first][2].address(), tile.buffers[first + 1][2].address()};
  }
};

/// Casts `Cols` columns, of which `at` is the warp's first place. The two pairs of tiles take
/// turns. The barrier also tells all that the other pair has been read, for which each warp's
/// latest `Pending` stores must be its only others.
template <DType Format, int Pending, int Cols = kTileCols>
__device__ float write_cast(const CastTiles& cast, const GemmTile& tile, int turn, Coordinates at,
                            const float* values, float factor) {
  const auto [rows_tile, columns_tile] = CastBuffers::of(tile, turn);
  const float largest =
      CastTiles::stage<Format, Cols>(values, factor, tile.warp % 4, rows_tile, columns_tile);
  wait_stores_read<Pending>();
  tile.sync_warpgroup();
  if (threadIdx.x % kWarpgroup == 0) cast.store(at, rows_tile, columns_tile);
  return largest;
}

template <class... Tensors>
bool fp8_gemm_can_take(const Launch& launch, const Fp8Product& product, const Tensors&... in_bf16) {
  return gemm_can_take(launch, in_bf16...) && rows_are_packed(product.a, product.b) &&
         product.a.cols() <= Fp8Product::kLongestQuickSum;
}

/// FP8 as bf16 of half the width, which is copied alike.
inline Tensor in_pairs(const Tensor& codes) {
  return codes.view(0, {codes.rows(), codes.cols() / 2}, DType::kBF16);
}

template <class Form, class Epilogue>
void fp8_gemm(const Launch& launch, const Fp8Product& product, const Epilogue& epilogue,
              const Tensor& left = {}, const Tensor& right = {}) {
  gemm<Form>(launch, in_pairs(product.a), in_pairs(product.b), epilogue, left, right);
}

}  // namespace kiln::cuda::hopper
