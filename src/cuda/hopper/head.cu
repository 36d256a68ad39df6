// The output head and its loss, with no pass over the logits.
//
// Softmax may subtract any constant from a row, not only its maximum. The target's logit z is known
// before the matmul, so the epilogue can store E = e^(logit − z) and add up S = Σ E. The loss is
// log S. With S taken from the target's entry of E, and w the row's loss weight, the logits'
// gradient is E · w/S. That factor moves to the small side of each matmul: dx = (E · weight) · w/S,
// and dweight = Eᵀ · (x · w/S). bf16 has fp32's range, so E loses nothing by being unnormalised.
//
// With capped logits, the stored E also has the cap's slope as a factor.
//
// FP8 lacks that range, so there one more pass divides each row by its target's entry, which is its
// largest, and casts it. That divisor joins the row's factor. The target's entry is then exact.

#include <algorithm>

#include "cuda/hopper/gemm.cuh"
#include "cuda/kernels/cast.cuh"
#include "cuda/kernels/swiglu.cuh"
#include "ops/cross_entropy.h"

namespace kiln::cuda::hopper {
namespace {

/// A row with a larger S, which means a loss above 55, is scaled down.
/// Below this, neither E · weight overflows nor x · w/S underflows.
constexpr float kLargestSum = 0x1p80F;
constexpr int kThreads = 256;
/// With a cap up to this, no sum of a tile's E overflows.
constexpr float kLargestCap = 40;
/// The largest power of two in E5M2, which a row's target gets.
constexpr float kFp8Target = 0x1p15F;
using Pack8 = Pack<bf16, 8>;

struct Head {
  const bf16 *x, *weight;
  const int32_t* targets;
  const float* loss_weights;
  float* losses;
  bf16* exps;           ///< Null if only the losses are wanted.
  float* partial_sums;  ///< (column tiles, rows)
  float* target_logits;
  float* factors;        ///< w/S
  float* cast_factors;   ///< For each row of E, only in FP8.
  Fp8Scale* cast_scale;  ///< What is left of those factors in the cast.
  bf16* scaled_x;
  int rows, channels, vocab, padded_vocab;
  bool selects;  ///< A selector's dweight is made from E in bf16, which has no cast's divisor.

  float cap;

  /// By the whole warp.
  [[nodiscard]] __device__ float logit(int64_t row, int64_t token) const {
    float sum = 0;
    for (int c = 8 * lane_index(); c < channels; c += 8 * kWarp) {
      const Pack8 a = Pack8::load(x + row * channels + c);
      const Pack8 b = Pack8::load(weight + token * channels + c);
#pragma unroll
      for (int j = 0; j < 8; ++j) sum += a[j] * b[j];
    }
    sum = warp_reduce<Add>(sum);
    return cap > 0 ? cap * capped_share<bf16>(sum, 1 / cap) : sum;
  }
};

/// A warp for each row. An unscored row gets infinity, which makes all its E zero.
__global__ void target_logits_kernel(Head h) {
  await_previous_kernel();
  const int64_t row = thread_index() / kWarp;
  if (row >= h.rows) return;
  const float logit = h.targets[row] == kNoTarget ? INFINITY : h.logit(row, h.targets[row]);
  if (lane_index() == 0) h.target_logits[row] = logit;
}

template <bool Capped>
struct ExpEpilogue {
  CUtensorMap exps;
  Head h;

  __device__ void prefetch(const GemmTile& /*tile*/) const {}

  __device__ void finish(const GemmTile& tile, GemmSums& sums) const {
    int next = static_cast<int>(tile.turn) * kSlabs;
#pragma unroll
    for (int half = 0; half < kGemmHalves; ++half) {
      const int top = tile.slab(half, 0).row + Slab::row_of(0);  // The lane's other row is 8 down.
      float shift[2];
      float total[2]{};
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        shift[r] = top + 8 * r < h.rows ? -kLog2E * h.target_logits[top + 8 * r] : 0;
      }
#pragma unroll
      for (int chunk = 0; chunk < kGemmChunks; ++chunk) {
        float* values = sums[half] + chunk * 2 * Slab::kPairs;
        exponentiate(values, tile.slab(half, chunk).col, shift, total);
        if (h.exps != nullptr)
          write_slab<kWarpBuffers - 1>(Slab::of(values), exps, tile.slab(half, chunk),
                                       tile.buffer(next++));
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float sum = warp_reduce<Add, 4>(total[r]);
        if (lane_index() % 4 == 0 && top + 8 * r < h.rows) {
          h.partial_sums[int64_t{tile.col / kGemmCols} * h.rows + top + 8 * r] = sum;
        }
      }
    }
  }

  /// Turns a slab of logits into E, and adds the exponentials to the `total` of the lane's two
  /// rows.
  __device__ void exponentiate(float* values, int first_col, const float (&shift)[2],
                               float (&total)[2]) const {
    if constexpr (Capped) {
#pragma unroll
      for (int i = 0; i < 2 * Slab::kPairs; ++i)
        values[i] = capped_share<bf16>(values[i], 1 / h.cap);
    }
    hide_padding(values, first_col);
#pragma unroll
    for (int i = 0; i < 2 * Slab::kPairs; ++i) {
      const float exp =
          fast_exp2(fmaf(values[i], Capped ? h.cap * kLog2E : kLog2E, shift[i / 2 % 2]));
      total[i / 2 % 2] += exp;
      values[i] = Capped ? exp * fmaxf(fmaf(-values[i], values[i], 1), 0) : exp;
    }
  }

  __device__ void hide_padding(float* values, int first_col) const {
    if (first_col + kTileCols <= h.vocab) return;
#pragma unroll
    for (int i = 0; i < 2 * Slab::kPairs; ++i) {
      if (first_col + Slab::col_of(i / 2) + i % 2 >= h.vocab) values[i] = -INFINITY;
    }
  }
};

/// By the whole warp. Divides a row of E by a power of two that brings its largest entries near 1,
/// and returns the divisor's logarithm with the new S. Only a tile that overflowed needs its logits
/// again, which is slow, but takes a loss above 88.
__device__ float2 shrink_row(const Head& h, int64_t row) {
  constexpr float kOverflow = 0x1p127F;
  const auto for_each_tile = [&](const auto& with_sum, const auto& with_exponent) {
    for (int first = 0; first < h.vocab; first += kGemmCols) {
      const int end = min(first + kGemmCols, h.vocab);
      const float sum = h.partial_sums[int64_t{first / kGemmCols} * h.rows + row];
      if (sum < kOverflow) with_sum(sum, first, end);
      for (int token = first; sum >= kOverflow && token < end; ++token)
        with_exponent(token, kLog2E * (h.logit(row, token) - h.target_logits[row]));
    }
  };
  float shift = 0;
  for_each_tile([&](float sum, int, int) { shift = fmaxf(shift, ceilf(log2f(sum))); },
                [&](int, float exponent) { shift = fmaxf(shift, ceilf(exponent)); });
  const bool stores = h.exps != nullptr;
  bf16* exps = stores ? h.exps + row * h.padded_vocab : nullptr;
  float total = 0;
  for_each_tile(
      [&](float sum, int first, int end) {
        total += ldexpf(sum, static_cast<int>(-shift));
        for (int token = first + lane_index(); stores && token < end; token += kWarp)
          exps[token] = ldexpf(exps[token], static_cast<int>(-shift));
      },
      [&](int token, float exponent) {
        const float value = exp2f(exponent - shift);
        if (stores && lane_index() == 0) exps[token] = value;
        total += value;
      });
  __syncwarp();
  return {shift / kLog2E, total};
}

/// By the whole warp. `excess` is that of the logit that was subtracted, over the target's.
__device__ void prepare_gradient(const Head& h, int64_t row, float excess, float sum) {
  const int32_t target = h.targets[row];
  const float share = h.cap > 0 && target != kNoTarget ? h.target_logits[row] / h.cap : 0;
  const bf16 of_target = (expf(-excess) - sum) * (1 - share * share);
  const float uncast_factor = target == kNoTarget ? 0 : h.loss_weights[row] / sum;
  float factor = uncast_factor;
  if (h.cast_factors != nullptr) {
    // For a sure answer the subtraction leaves only rounding errors, and other entries may be
    // larger.
    const float divisor = target == kNoTarget ? 1 : fmaxf(fabsf(of_target), 0x1p-16F * sum);
    factor *= divisor;
    if (lane_index() == 0) h.cast_factors[row] = kFp8Target / divisor;
    if (lane_index() == 0 && row == 0) *h.cast_scale = {1 / kFp8Target, kFp8Target};
  }
  if (lane_index() == 0) {
    h.factors[row] = factor;
    if (target != kNoTarget) h.exps[row * h.padded_vocab + target] = of_target;
  }
  for (int c = 8 * lane_index(); c < h.channels && h.scaled_x != nullptr; c += 8 * kWarp) {
    Floats<8> x = Pack8::load(h.x + row * h.channels + c).floats();
#pragma unroll
    for (float& value : x.at) value *= h.selects ? uncast_factor : factor;
    Pack8::of(x).store(h.scaled_x + row * h.channels + c);
  }
}

/// By the whole warp.
__device__ void finish_row(const Head& h, int64_t row, float whole_sum) {
  const auto [excess, sum] = whole_sum > kLargestSum ? shrink_row(h, row) : float2{0, whole_sum};
  if (lane_index() == 0) h.losses[row] = h.targets[row] == kNoTarget ? 0 : excess + logf(sum);
  if (h.exps != nullptr) prepare_gradient(h, row, excess, sum);
}

/// A block for each 32 rows: first a lane for each row, to add its partial sums, then a warp.
__global__ void __launch_bounds__(kWarp* kWarp) losses_kernel(Head h, int column_tiles) {
  await_previous_kernel();
  __shared__ float of_warp[kWarp][kWarp + 1];
  const int warp = warp_index();
  const int64_t first = int64_t{blockIdx.x} * kWarp;
  float sum = 0;
  for (int64_t tile = warp; tile < column_tiles && first + lane_index() < h.rows; tile += kWarp) {
    sum += h.partial_sums[tile * h.rows + first + lane_index()];
  }
  of_warp[warp][lane_index()] = sum;
  __syncthreads();
  if (first + warp < h.rows)
    finish_row(h, first + warp, warp_reduce<Add>(of_warp[lane_index()][warp]));
}

__global__ void scale_rows_kernel(Head h, bf16* dx, const float* unscaled) {
  await_previous_kernel();
  const int64_t at = 4 * thread_index();
  if (at >= int64_t{h.rows} * h.channels) return;
  Floats<4> values = Pack<float, 4>::load(unscaled + at).floats();
#pragma unroll
  for (float& value : values.at) value *= h.factors[at / h.channels];
  Pack<bf16, 4>::of(values).store(dx + at);
}

__global__ void __launch_bounds__(kThreads)
    cast_exps_kernel(CastRef cast, const bf16* __restrict__ exps,
                     const float* __restrict__ factors) {
  await_previous_kernel();
  const Patch::Place at = Patch::place_in(cast);
  if (!at.is_inside) return;
  Patch patch;
  float unused_largest = 0;
#pragma unroll
  for (int i = 0; i < Patch::kRows; ++i) {
    const Floats<8> values = Pack8::load(exps + (at.row + i) * cast.cols + at.col).floats();
    patch.set(i, to_fp8_pack<DType::kE5M2>(values, factors[at.row + i], unused_largest));
  }
  patch.store(cast, at.row, at.col);
}

/// The tensors between the forward matmul and the two backward ones.
struct Scratch {
  Scratch() = default;
  Scratch(Call& call, const HeadLoss& op)
      : exps(call.scratch({op.x.rows(), op.weight.rows()}, DType::kBF16)),
        scaled_x(op.dweight ? call.scratch(op.x.shape(), DType::kBF16) : Tensor()),
        unscaled_dx(call.scratch(op.x.shape(), DType::kF32)),
        selected_exps(op.selector ? call.scratch({op.x.rows(), op.selector.cols()}, DType::kBF16)
                                  : Tensor()) {}

  Tensor exps, scaled_x, unscaled_dx, selected_exps;
};

/// The matmuls in bf16 that make dweight, in their order. A selector first narrows E to its
/// columns.
std::vector<Gemm> weight_grad_gemms(const HeadLoss& op, const Scratch& scratch) {
  if (!op.dweight) return {};
  const auto from = [&](const Tensor& exps) {
    return gemm_of(MatmulWeightGrad{exps, scratch.scaled_x, op.dweight, op.accumulate});
  };
  if (!op.selector) return {from(scratch.exps)};
  return {gemm_of(MatmulInputGrad{scratch.exps, op.selector, scratch.selected_exps}),
          from(scratch.selected_exps)};
}

bool supports_all(Blas& blas, const Gemm& input_grad, const std::vector<Gemm>& weight_grad) {
  return blas.supports(input_grad) &&
         std::ranges::all_of(weight_grad, [&](const Gemm& gemm) { return blas.supports(gemm); });
}

bool can_take(const Launch& launch, const HeadLoss& op) {
  return gemm_can_take(launch, op.x, op.weight, op.dx) && op.weight.rows() % 8 == 0 &&
         op.cap <= kLargestCap;
}

/// Fills the losses, E and the scaled x. Only FP8 has a `cast_scale`.
Head find_losses(const Launch& launch, const HeadLoss& op, const Scratch& scratch,
                 const Tensor& cast_scale = {}) {
  const int64_t rows = op.x.rows();
  const auto column_tiles = static_cast<int>(ceil_div(op.weight.rows(), kGemmCols));
  const Head h{.x = op.x.as<bf16>(),
               .weight = op.weight.as<bf16>(),
               .targets = op.targets.as<int32_t>(),
               .loss_weights = op.loss_weights.as<float>(),
               .losses = op.losses.as<float>(),
               .exps = scratch.exps.as<bf16>(),
               .partial_sums = launch.scratch<float>(column_tiles * rows),
               .target_logits = launch.scratch<float>(rows),
               .factors = launch.scratch<float>(rows),
               .cast_factors = cast_scale ? launch.scratch<float>(rows) : nullptr,
               .cast_scale = static_cast<Fp8Scale*>(cast_scale.data()),
               .scaled_x = scratch.scaled_x.as<bf16>(),
               .rows = static_cast<int>(rows),
               .channels = static_cast<int>(op.x.cols()),
               .vocab = static_cast<int>(op.vocab),
               .padded_vocab = static_cast<int>(op.weight.rows()),
               .selects = static_cast<bool>(op.selector),
               .cap = op.cap};
  launch(target_logits_kernel, {ceil_div(rows * kWarp, kThreads), kThreads, 0, Start::kEarly}, h);
  const CUtensorMap exps = scratch.exps ? tensor_map(scratch.exps, kWarpRows) : CUtensorMap{};
  op.cap > 0 ? gemm<ForwardGemm>(launch, op.x, op.weight, ExpEpilogue<true>{exps, h})
             : gemm<ForwardGemm>(launch, op.x, op.weight, ExpEpilogue<false>{exps, h});
  launch(losses_kernel, {ceil_div(rows, kWarp), kWarp * kWarp, 0, Start::kEarly}, h, column_tiles);
  return h;
}

void scale_dx(const Launch& launch, const Head& h, const Tensor& dx, const Tensor& unscaled) {
  launch(scale_rows_kernel, {ceil_div(dx.size() / 4, kThreads), kThreads, 0, Start::kEarly}, h,
         dx.as<bf16>(), unscaled.as<float>());
}

bool head_loss(Launch& launch, const HeadLoss& op) {
  if (!can_take(launch, op)) return false;
  if (!op.dx) {
    find_losses(launch, op, {});
    return true;
  }
  Call& call = launch.call();
  const Scratch scratch(call, op);
  const Gemm input_grad = gemm_of(MatmulInputGrad{scratch.exps, op.weight, scratch.unscaled_dx});
  const std::vector<Gemm> weight_grad = weight_grad_gemms(op, scratch);
  Blas& blas = launch.gpu().blas();
  if (!supports_all(blas, input_grad, weight_grad)) return false;

  const Head h = find_losses(launch, op, scratch);
  blas.multiply(call, input_grad);
  scale_dx(launch, h, op.dx, scratch.unscaled_dx);
  for (const Gemm& gemm : weight_grad) blas.multiply(call, gemm);
  return true;
}

bool fp8_head_loss(Launch& launch, const Fp8HeadLoss& fp8_op) {
  const HeadLoss& op = fp8_op.plain;
  const int64_t rows = op.x.rows();
  const int64_t tokens = op.weight.rows();
  if (!can_take(launch, op) || rows % Patch::kRows != 0) return false;
  Call& call = launch.call();
  const Scratch scratch(call, op);
  // The gradient of a few selected rows is too small a matmul to gain from FP8.
  const bool casts_for_dweight = op.dweight && !op.selector;
  const auto columns = [&](int64_t count, DType format) {
    return casts_for_dweight ? call.scratch({count, rows}, format) : Tensor();
  };
  const Fp8Tensor exps{call.scratch({rows, tokens}, DType::kE5M2),
                       columns(tokens, DType::kE5M2),
                       call.scratch({1, kScaleFloats}),
                       {}};
  const Fp8Tensor x{
      {}, columns(op.x.cols(), DType::kE4M3), call.scratch({1, kScaleFloats}), call.scratch({1})};
  const Gemm input_grad =
      gemm_of(Fp8Matmul{{exps.rows, exps.scale, fp8_op.transposed, fp8_op.transposed_scale},
                        {},
                        scratch.unscaled_dx});
  const Fp8Matmul fp8_weight_grad{
      {exps.columns, exps.scale, x.columns, x.scale}, {}, op.dweight, op.accumulate};
  const std::vector<Gemm> weight_grad =
      casts_for_dweight ? std::vector{gemm_of(fp8_weight_grad)} : weight_grad_gemms(op, scratch);
  Blas& blas = launch.gpu().blas();
  if (!supports_all(blas, input_grad, weight_grad)) return false;

  const Head h = find_losses(launch, op, scratch, exps.scale);
  launch(cast_exps_kernel,
         {ceil_div(Patch::warps_for(rows, tokens), kThreads / kWarp), kThreads, 0, Start::kEarly},
         CastRef::of(exps, scratch.exps), h.exps, h.cast_factors);
  blas.multiply(call, input_grad);
  scale_dx(launch, h, op.dx, scratch.unscaled_dx);
  if (casts_for_dweight) {
    // The parts of this variant are no ops of their own, so no observer sees them.
    Arena no_memory;
    Executor inner(launch.gpu(), no_memory, {.dry = launch.dry()});
    cast_with_own_scale(inner, scratch.scaled_x, x);
  }
  for (const Gemm& gemm : weight_grad) blas.multiply(call, gemm);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kHopper,
      {variant(
           "hopper", head_loss,
           {"vocab", "cap", "no loss_weights", "no dx", "no dweight", "accumulate", "selector"}),
       variant("hopper", fp8_head_loss, {"vocab", "no dweight", "accumulate", "selector"})});
});

}  // namespace
}  // namespace kiln::cuda::hopper
