#include "cuda/kernels/bias_grad.cuh"
#include "cuda/kernels/cast.cuh"
#include "cuda/kernels/gelu.cuh"
#include "cuda/kernels/matmul.cuh"

namespace kiln::cuda {
namespace {

constexpr int kThreads = 128;

enum class Source : uint8_t { kPlain, kGelu, kGeluBackward };

/// Casts x, gelu(x) or x · gelu′(pre). The last also leaves each warp's column sums in `sums`.
template <DType Format, Source From>
__global__ void __launch_bounds__(kThreads)
    patch_kernel(CastRef cast, const bf16* __restrict__ x, const bf16* __restrict__ pre,
                 float* sums) {
  using P = Patch;
  using Row = Pack<bf16, P::kCols>;
  await_previous_kernel();
  const auto [band, row, col, inside] = Patch::place_in(cast);
  Patch patch;
  float largest = 0;
  Floats<P::kCols> sum{};
  if (inside) {
    const float factor = cast.scale->factor;
#pragma unroll
    for (int i = 0; i < P::kRows; ++i) {
      const int64_t at = (row + i) * cast.cols + col;
      Floats<P::kCols> values = Row::load(x + at).floats();
      const Row slope_at = From == Source::kGeluBackward ? Row::load(pre + at) : Row{};
#pragma unroll
      for (int j = 0; j < P::kCols; ++j) {
        if constexpr (From == Source::kGelu) values[j] = gelu<bf16>(values[j]);
        if constexpr (From == Source::kGeluBackward) values[j] *= gelu_slope<bf16>(slope_at[j]);
      }
      sum += values;
      patch.set(i, to_fp8_pack<Format>(values, factor, largest));
    }
    patch.store(cast, row, col);
  }
  cast.report(largest);
  if constexpr (From == Source::kGeluBackward) {
#pragma unroll
    for (int j = 0; j < P::kCols; ++j) {
      sum[j] += __shfl_xor_sync(kAllLanes, sum[j], 8);
      sum[j] += __shfl_xor_sync(kAllLanes, sum[j], 16);
    }
    if (inside && threadIdx.x % kWarp < 8)
      Pack<float, P::kCols>::of(sum).store(sums + band * cast.cols + col);
  }
}

template <DType Format, Source From>
void cast_in_patches(Launch& launch, const Tensor& x, const Fp8Tensor& cast, const Tensor& pre = {},
                     const Tensor& sums = {}) {
  const int64_t warps = Patch::warps_for(x.rows(), x.cols());
  launch(patch_kernel<Format, From>,
         {ceil_div(warps, kThreads / kWarp), kThreads, 0, Start::kEarly}, CastRef::of(cast, x),
         x.as<bf16>(), pre.as<bf16>(), sums.as<float>());
}

bool cast_patches(Launch& launch, const Fp8Cast& op) {
  if (!fits_patches(op.x, op.cast)) return false;
  if (format_of(op.cast) == DType::kE4M3) {
    cast_in_patches<DType::kE4M3, Source::kPlain>(launch, op.x, op.cast);
  } else {
    cast_in_patches<DType::kE5M2, Source::kPlain>(launch, op.x, op.cast);
  }
  return true;
}

bool gelu_patches(Launch& launch, const Fp8MatmulGelu& op) {
  if (!fits_patches(op.pre, op.cast)) return false;
  launch.call().executor().run(Fp8Matmul{op.product, op.bias, op.pre});
  cast_in_patches<DType::kE4M3, Source::kGelu>(launch, op.pre, op.cast);
  return true;
}

bool gelu_backward_patches(Launch& launch, const Fp8MatmulGeluBackward& op) {
  if (!fits_patches(op.pre, op.cast)) return false;
  const Tensor dy = launch.call().scratch(op.pre.shape(), op.pre.dtype());
  const Tensor sums = launch.call().scratch({ceil_div(dy.rows(), Patch::kWarpSide), dy.cols()});
  launch.call().executor().run(Fp8Matmul{op.product, {}, dy});
  cast_in_patches<DType::kE5M2, Source::kGeluBackward>(launch, dy, op.cast, op.pre, sums);
  sum_columns(launch, {sums, op.dbias, op.accumulate});
  return true;
}

template <class T>
__global__ void __launch_bounds__(1024) scalar_kernel(CastRef cast, const T* x, DType format) {
  const int64_t at = thread_index();
  const bool inside = at < cast.rows * cast.cols;
  const float value = inside ? static_cast<float>(x[at]) : 0;
  cast.report(fmaxf(fabsf(value), 0));
  if (!inside) return;
  const float scaled = value * cast.scale->factor;
  const auto code =
      static_cast<uint8_t>(format == DType::kE4M3 ? to_fp8_pair<DType::kE4M3>(scaled, 0)
                                                  : to_fp8_pair<DType::kE5M2>(scaled, 0));
  const int64_t row = at / cast.cols;
  const int64_t place = cast.interleaved ? interleaved_place(row, cast.rows) : row;
  if (cast.by_rows != nullptr) cast.by_rows[at] = code;
  if (cast.by_columns != nullptr) cast.by_columns[at % cast.cols * cast.rows + place] = code;
}

bool cast_scalar(Launch& launch, const Fp8Cast& op) {
  const int threads = launch.block_size(256);
  dispatch(op.x.dtype(), [&]<class T>(T) {
    launch(scalar_kernel<T>, {ceil_div(op.x.size(), threads), threads}, CastRef::of(op.cast, op.x),
           op.x.as<T>(), format_of(op.cast));
  });
  return true;
}

template <class T>
__global__ void widen_kernel(T* out, const uint8_t* codes, int64_t count, const Fp8Scale* scale,
                             DType format) {
  const int64_t at = thread_index();
  if (at >= count) return;
  const __half value =
      __nv_cvt_fp8_to_halfraw(codes[at], format == DType::kE4M3 ? __NV_E4M3 : __NV_E5M2);
  out[at] = static_cast<T>(__half2float(value) * scale->inverse);
}

/// For the shapes that cuBLASLt does not multiply in FP8. bf16 holds each FP8 value exactly, unless
/// its scale is dithered.
bool widened(Launch& launch, const Fp8Matmul& op) {
  const auto widen = [&](const Tensor& codes, const Tensor& scale) {
    Tensor wide = launch.call().scratch(codes.shape(), op.y.dtype());
    dispatch(wide.dtype(), [&]<class T>(T) {
      launch(widen_kernel<T>, {ceil_div(codes.size(), kThreads), kThreads}, wide.as<T>(),
             static_cast<const uint8_t*>(codes.data()), codes.size(),
             static_cast<const Fp8Scale*>(scale.data()), codes.dtype());
    });
    return wide;
  };
  Gemm gemm = gemm_of(op);
  gemm.a = widen(gemm.a, gemm.a_scale);
  gemm.b = widen(gemm.b, gemm.b_scale);
  gemm.a_scale = gemm.b_scale = {};
  multiply(launch, gemm);
  return true;
}

__global__ void rescale_kernel(ScaleRule rule) {
  if (thread_index() < rule.count) rule.apply(thread_index());
}

bool rescale_each(Launch& launch, const Fp8Rescale& op) {
  launch(rescale_kernel, {ceil_div(op.amax.cols(), kThreads), kThreads}, ScaleRule::of(op));
  return true;
}

__global__ void dither_kernel(unsigned /*node*/, float multiplier, const Fp8Scale* scales,
                              Fp8Scale* dithered, int64_t count) {
  if (const int64_t at = thread_index(); at < count)
    dithered[at] = Fp8Dither::times(scales[at], multiplier);
}

bool dither_each(Launch& launch, const Fp8Dither& op) {
  launch.node(
      dither_kernel, {ceil_div(op.scales.rows(), kThreads), kThreads},
      [clock = op.clock] { return Fp8Dither::multiplier(clock); },
      static_cast<const Fp8Scale*>(op.scales.data()), static_cast<Fp8Scale*>(op.result.data()),
      op.scales.rows());
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kGeneric,
      {variant("patches", cast_patches, {"no rows", "no columns", "in order"}),
       variant("scalar", cast_scalar, {"no rows", "no columns", "in order"}, Use::kLastResort),
       variant("patches", gelu_patches, {"no bias"}),
       variant("patches", gelu_backward_patches, {"no dbias", "accumulate"}),
       variant("widened", widened, {"bias", "accumulate"}, Use::kLastResort),
       variant("each", rescale_each, {"keep"}), variant("each", dither_each, {"clock"})});
});

}  // namespace
}  // namespace kiln::cuda
