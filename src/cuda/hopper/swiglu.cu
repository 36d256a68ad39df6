// The gated MLP's matmuls, in bf16 and FP8, with SwiGLU or its gradient in the epilogue. An
// adapter's term joins the matmul as one more stage.

#include "cuda/hopper/gemm_fp8.cuh"
#include "cuda/kernels/swiglu.cuh"
#include "ops/swiglu.h"

namespace kiln::cuda::hopper {
namespace {

/// A forward tile has 96 gates, which leave in pieces of so many columns.
constexpr int kPieceCols = 32;
constexpr int kPieces = kGemmCols / 2 / kPieceCols;
constexpr int kPieceValues = kPieceCols / 2;  ///< For each lane.
constexpr uint32_t kPieceBytes = kWarpRows * kPieceCols * 2;

/// What all these epilogues have.
struct GatedEpilogue {
  ProductScales scales;  ///< Only in FP8.
  int width;             ///< The gates in a row, which is a multiple of 64.

  __device__ void rescale(GemmSums& sums) const {
    const float inverse = scales.inverse();
#pragma unroll
    for (auto& half : sums) {
#pragma unroll
      for (float& sum : half) sum *= inverse;
      pin(half);
    }
  }
};

/// Leaves a piece in shared memory as bf16, and rounds the values likewise.
__device__ void stage_piece(float* values, uint32_t buffer) {
  const int row = lane_index() % 16;
#pragma unroll
  for (int step = 0; step < 2; ++step) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float* two = values + 8 * step + 2 * i;
      pairs[i] = to_bf16_pair(two[0], two[1]);
      two[0] = low_of(pairs[i]);
      two[1] = high_of(pairs[i]);
    }
    const int chunk = (2 * step + lane_index() / 16) ^ (row / 2 % 4);
    store_blocks(pairs, buffer + row * 2 * kPieceCols + 16 * chunk);
  }
}

template <bool Casts, bool IsGelu>
struct ForwardEpilogue : GatedEpilogue {
  CUtensorMap pre, y;
  CastTiles cast;  ///< Takes the place of y.

  __device__ void prefetch(const GemmTile& /*tile*/) const {}

  __device__ void finish(const GemmTile& tile, GemmSums& sums) const {
    float largest = 0;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int col = tile.col / 2 + piece * kPieceCols;
      if (col >= width) break;
#pragma unroll
      for (int half = 0; half < kGemmHalves; ++half) {
        float* gates = sums[half] + piece * kPieceValues;
        largest = fmaxf(largest, write(tile, half, {col, tile.slab(half, 0).row}, gates,
                                       gates + kPieces * kPieceValues));
      }
    }
    if constexpr (Casts) cast.ref.report(largest);
  }

  /// The two halves take turns with the warp's buffers. Returns the largest magnitude that it
  /// casts.
  __device__ float write(const GemmTile& tile, int half, Coordinates at, float* gates,
                         float* values) const {
    const uint32_t buffer = tile.buffer(Casts ? half : 2 * half);
    if constexpr (!Casts) wait_stores_read<3>();  // Otherwise `write_cast` has waited.
    __syncwarp();
    stage_piece(gates, buffer);
    stage_piece(values, buffer + kPieceBytes);
    // From the rounded values, which are the ones that the backward pass will see.
#pragma unroll
    for (int i = 0; i < kPieceValues; ++i)
      values[i] = SwigluPoint<bf16, IsGelu>(gates[i], values[i]).y();
    if constexpr (!Casts) stage_piece(values, buffer + 2 * kPieceBytes);
    publish_shared();
    __syncwarp();
    if (lane_index() == 0) {
      store_tile(pre, at, buffer);
      store_tile(pre, {at.col + width, at.row}, buffer + kPieceBytes);
      if constexpr (!Casts) store_tile(y, at, buffer + 2 * kPieceBytes);
    }
    return Casts ? write_cast<DType::kE4M3, 2, kPieceCols>(cast, tile, half, at, values,
                                                           cast.ref.scale->factor)
                 : 0;
  }
};

/// Each slab of gates is copied to a buffer, and its values to the next.
struct BackwardInputs : GatedEpilogue {
  CUtensorMap pre;

  __device__ static Coordinates place(const GemmTile& tile, int slab) {
    return tile.slab(slab % kGemmHalves, slab / kGemmHalves);
  }
  [[nodiscard]] __device__ Coordinates of_values(Coordinates gates) const {
    return {gates.col + width, gates.row};
  }

  __device__ void fetch(const GemmTile& tile, int slab, int buffer) const {
    if (lane_index() != 0) return;
    tile.loaded[slab].arrive_expecting(2 * SharedTile<kWarpRows>::kBytes);
    load_tile(tile.buffer(buffer), pre, place(tile, slab), tile.loaded[slab]);
    load_tile(tile.buffer(buffer + 1), pre, of_values(place(tile, slab)), tile.loaded[slab]);
  }

  __device__ void bring_to_l2(const GemmTile& tile, int slab) const {
    if (lane_index() != 0 || slab >= kSlabs) return;
    bring_tile_to_l2(pre, place(tile, slab));
    bring_tile_to_l2(pre, of_values(place(tile, slab)));
  }

  /// A slab's gates and values, of which a step loads its own part.
  struct Operands {
    Slab gates, values;

    __device__ void load(const GemmTile& tile, int buffer, int step) {
      load_blocks(gates.pairs + 4 * step, Slab::in_rows(tile.buffer(buffer), step));
      load_blocks(values.pairs + 4 * step, Slab::in_rows(tile.buffer(buffer + 1), step));
    }
  };

  /// For the 16 columns of one step. `dy` becomes the gates' gradient.
  template <bool IsGelu>
  __device__ static void differentiate(const Operands& operands, int step, float* dy,
                                       float (&dup)[8], uint32_t* y_pairs) {
    const uint32_t* gates = operands.gates.step(step);
    const uint32_t* values = operands.values.step(step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const SwigluPoint<bf16, IsGelu> low(low_of(gates[i]), low_of(values[i]));
      const SwigluPoint<bf16, IsGelu> high(high_of(gates[i]), high_of(values[i]));
      dup[2 * i] = low.dup(dy[2 * i]);
      dup[2 * i + 1] = high.dup(dy[2 * i + 1]);
      dy[2 * i] = low.dgate(dy[2 * i]);
      dy[2 * i + 1] = high.dgate(dy[2 * i + 1]);
      y_pairs[i] = to_bf16_pair(low.y(), high.y());
    }
  }
};

/// The gradients replace the inputs in their buffers. Two slabs take turns.
template <bool IsGelu>
struct BackwardEpilogue : BackwardInputs {
  CUtensorMap dpre, y;
  bool forms_y;

  __device__ void prefetch(const GemmTile& tile) const {
    fetch(tile, 0, 0);
    fetch(tile, 1, 2);
  }

  __device__ static void replace(const float* values, uint32_t buffer, int step) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = to_bf16_pair(values[2 * i], values[2 * i + 1]);
    store_blocks(pairs, Slab::in_rows(buffer, step));
  }

  __device__ void finish(const GemmTile& tile, GemmSums& sums) const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int buffer = slab % 2 * 2;
      const Coordinates at = place(tile, slab);
      bring_to_l2(tile, slab + 2);
      tile.loaded[slab].wait(tile.turn);
      Slab result;
      Operands operands;
#pragma unroll
      for (int step = 0; step < Slab::kSteps; ++step) {
        float* dy = sums[slab % kGemmHalves] + slab / kGemmHalves * 2 * Slab::kPairs + 8 * step;
        float dup[8];
        operands.load(tile, buffer, step);
        differentiate<IsGelu>(operands, step, dy, dup, result.pairs + 4 * step);
        replace(dy, tile.buffer(buffer), step);
        replace(dup, tile.buffer(buffer + 1), step);
      }
      publish_shared();
      __syncwarp();
      if (at.col < width) {
        if (lane_index() == 0) {
          store_tile(dpre, at, tile.buffer(buffer));
          store_tile(dpre, of_values(at), tile.buffer(buffer + 1));
        }
        if (forms_y) write_slab<1>(result, y, at, tile.buffer(buffer));
      }
      if (slab == kSlabs - 2) continue;
      wait_stores_read<0>();
      if (slab + 2 < kSlabs) fetch(tile, slab + 2, buffer);
    }
  }
};

/// The casts take two of the warp's four buffers, which leaves room for one slab at a time.
template <bool IsGelu>
struct CastingBackwardEpilogue : BackwardInputs {
  CastTiles cast;

  __device__ void prefetch(const GemmTile& tile) const {
    fetch(tile, 0, 0);
    bring_to_l2(tile, 1);
    bring_to_l2(tile, 2);
  }

  __device__ void finish(const GemmTile& tile, GemmSums& sums) const {
    const float factor = cast.ref.scale->factor;
    const CastBuffers of_gates = CastBuffers::of(tile, 0);
    const CastBuffers of_ups = CastBuffers::of(tile, 1);
    float largest = 0;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      bring_to_l2(tile, slab + 3);
      tile.loaded[slab].wait(tile.turn);
      // Once the first slab's sums are gone, there are registers to empty the buffers at once.
      Operands operands;
      if (slab > 0) {
#pragma unroll
        for (int step = 0; step < Slab::kSteps; ++step) operands.load(tile, 0, step);
        pin(operands.gates.pairs);
        pin(operands.values.pairs);
        __syncwarp();
        if (slab + 1 < kSlabs) fetch(tile, slab + 1, 0);
      }
      uint2 dgates[Slab::kSteps];
      uint2 dups[Slab::kSteps];
#pragma unroll
      for (int step = 0; step < Slab::kSteps; ++step) {
        float* dy = sums[slab % kGemmHalves] + slab / kGemmHalves * 2 * Slab::kPairs + 8 * step;
        float dup[8];
        uint32_t unused_y[4];
        if (slab == 0) operands.load(tile, 0, step);
        differentiate<IsGelu>(operands, step, dy, dup, unused_y);
        dgates[step] = to_fp8_pack<DType::kE5M2>(dy, factor, largest);
        dups[step] = to_fp8_pack<DType::kE5M2>(dup, factor, largest);
      }
      if (slab == 0) fetch(tile, 1, 0);
      wait_stores_read<0>();
      tile.sync_warpgroup();
#pragma unroll
      for (int step = 0; step < Slab::kSteps; ++step) {
        CastTiles::stage_step(dgates[step], step, tile.warp % 4, of_gates.rows_tile,
                              of_gates.columns_tile);
        CastTiles::stage_step(dups[step], step, tile.warp % 4, of_ups.rows_tile,
                              of_ups.columns_tile);
      }
      publish_shared();
      tile.sync_warpgroup();
      if (const Coordinates at = place(tile, slab);
          threadIdx.x % kWarpgroup == 0 && at.col < width) {
        cast.store(at, of_gates.rows_tile, of_gates.columns_tile);
        cast.store(of_values(at), of_ups.rows_tile, of_ups.columns_tile);
      }
    }
    cast.ref.report(largest);
  }
};

template <DType Format>
struct ForwardForm : GemmForm<Inner::kAlongRows, Format> {
  static constexpr bool kGated = true;
  static constexpr bool kTakesTerm = true;
};

/// In FP8 the weight comes transposed.
template <DType Format>
struct BackwardForm
    : GemmForm<Format == DType::kBF16 ? Inner::kDownColumns : Inner::kAlongRows, Format> {
  static constexpr bool kTakesTerm = true;
  static constexpr Inner kLayoutTerm = Inner::kDownColumns;
};

template <class TypedOp>
bool fits(const Launch& launch, const TypedOp& op) {
  return gemm_can_take(launch, op.term.left, op.term.right, op.pre, op.y) &&
         op.pre.cols() % (2 * kTileCols) == 0 &&
         (!op.term || op.term.left.cols() <= kMostTermStages * kGemmDepth);
}

GatedEpilogue gated(const Tensor& pre, const Fp8Product& product = {}) {
  return {ProductScales::of(product), static_cast<int>(pre.cols() / 2)};
}

CUtensorMap in_pieces(const Tensor& tensor) { return tensor_map(tensor, kWarpRows, 1, kPieceCols); }

template <bool IsGelu, class TypedOp>
BackwardEpilogue<IsGelu> backward_epilogue(const TypedOp& op, const Fp8Product& product = {}) {
  return {{gated(op.pre, product), tensor_map(op.pre, kWarpRows)},
          tensor_map(op.dpre, kWarpRows),
          op.y ? tensor_map(op.y, kWarpRows) : CUtensorMap{},
          static_cast<bool>(op.y)};
}

template <bool IsGelu>
bool forward(Launch& launch, const MatmulSwiglu& op) {
  if (!fits(launch, op) || !gemm_can_take(launch, op.x, op.weight)) return false;
  gemm<ForwardForm<DType::kBF16>>(
      launch, op.x, op.weight,
      ForwardEpilogue<false, IsGelu>{gated(op.pre), in_pieces(op.pre), in_pieces(op.y), {}},
      op.term.left, op.term.right);
  return true;
}

template <bool IsGelu>
bool backward(Launch& launch, const MatmulSwigluBackward& op) {
  if (!fits(launch, op) || !gemm_can_take(launch, op.dy, op.weight, op.dpre)) return false;
  gemm<BackwardForm<DType::kBF16>>(launch, op.dy, op.weight, backward_epilogue<IsGelu>(op),
                                   op.term.left, op.term.right);
  return true;
}

template <bool IsGelu>
bool fp8_forward(Launch& launch, const Fp8MatmulSwiglu& op) {
  if (!fits(launch, op) || !fp8_gemm_can_take(launch, op.product) ||
      (op.cast && (op.y || !CastTiles::can_take(op.cast))))
    return false;
  const auto run = [&](const auto& epilogue) {
    fp8_gemm<ForwardForm<DType::kE4M3>>(launch, op.product, epilogue, op.term.left, op.term.right);
  };
  const GatedEpilogue common = gated(op.pre, op.product);
  op.cast ? run(ForwardEpilogue<true, IsGelu>{
                common, in_pieces(op.pre), {}, CastTiles::of(op.cast, kPieceCols)})
          : run(ForwardEpilogue<false, IsGelu>{common, in_pieces(op.pre), in_pieces(op.y), {}});
  return true;
}

template <bool IsGelu>
bool fp8_backward(Launch& launch, const Fp8MatmulSwigluBackward& op) {
  if (!fits(launch, op) || !fp8_gemm_can_take(launch, op.product, op.dpre) ||
      (op.cast && (op.dpre || op.y || !CastTiles::can_take(op.cast))))
    return false;
  const auto run = [&](const auto& epilogue) {
    fp8_gemm<BackwardForm<DType::kE5M2>>(launch, op.product, epilogue, op.term.left, op.term.right);
  };
  op.cast ? run(CastingBackwardEpilogue<IsGelu>{
                {gated(op.pre, op.product), tensor_map(op.pre, kWarpRows)}, CastTiles::of(op.cast)})
          : run(backward_epilogue<IsGelu>(op, op.product));
  return true;
}

template <auto WithSilu, auto WithGelu, class TypedOp>
bool by_activation(Launch& launch, const TypedOp& op) {
  return op.gelu ? WithGelu(launch, op) : WithSilu(launch, op);
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kHopper,
      {variant("hopper", by_activation<forward<false>, forward<true>, MatmulSwiglu>,
               {"gelu", "left", "right"}),
       variant("hopper", by_activation<backward<false>, backward<true>, MatmulSwigluBackward>,
               {"gelu", "left", "right", "y"}),
       variant("hopper", by_activation<fp8_forward<false>, fp8_forward<true>, Fp8MatmulSwiglu>,
               {"gelu", "left", "right", "y", "no rows", "no columns", "no scale", "no amax"}),
       variant("hopper",
               by_activation<fp8_backward<false>, fp8_backward<true>, Fp8MatmulSwigluBackward>,
               {"gelu", "left", "right", "dpre", "y", "no rows", "no columns", "no scale",
                "no amax"})});
});

}  // namespace
}  // namespace kiln::cuda::hopper
