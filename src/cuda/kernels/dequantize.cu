#include <cuda_fp8.h>

#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"
#include "ops/dequantize.h"

namespace kiln::cuda {
namespace {

constexpr int kThreads = 256;
/// A thread takes so many packs, which lie a block apart, so that enough loads are in flight.
constexpr int kPacks = 4;

/// Lane i of each warp holds level i mod 16 of a format with four bits, so that looking one up is a
/// shuffle. kNf4 stands for both such formats.
template <class T, int W, Quantization Format>
__global__ void __launch_bounds__(kThreads)
    dequantize_kernel(T* y, const uint8_t* codes, const T* scales, int64_t size,
                      const __grid_constant__ Floats<16> levels) {
  constexpr bool kWide = Format != Quantization::kNf4;
  constexpr int kBytes = kWide || W == 1 ? W : W / 2;
  const float own_level = levels[static_cast<int>(threadIdx.x % 16)];
  const auto first_of = [](int pack) {
    return ((int64_t{blockIdx.x} * kPacks + pack) * kThreads + threadIdx.x) * W;
  };
  Pack<uint8_t, kBytes> bytes[kPacks];
  float scale[kPacks];
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    // Threads past the end go on with the last pack, since a shuffle needs all lanes.
    const int64_t first = min(first_of(pack), size - W);
    bytes[pack] = Pack<uint8_t, kBytes>::load(codes + (kWide ? first : first / 2));
    scale[pack] = static_cast<float>(scales[first / kQuantizationBlock]);
  }
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    Floats<W> values;
#pragma unroll
    for (int i = 0; i < W; ++i) {
      if constexpr (Format == Quantization::kInt8) {
        values[i] = static_cast<int8_t>(bytes[pack].words[i]);
      } else if constexpr (Format == Quantization::kFp8) {
        values[i] = __half2float(__nv_cvt_fp8_to_halfraw(bytes[pack].words[i], __NV_E4M3));
      } else {
        const bool is_second = (W == 1 ? threadIdx.x : i) % 2 == 1;
        const int byte = bytes[pack].words[i / 2];
        values[i] = __shfl_sync(kAllLanes, own_level, is_second ? byte % 16 : byte / 16);
      }
      values[i] *= scale[pack];
    }
    if (first_of(pack) < size) Pack<T, W>::of(values).store(y + first_of(pack));
  }
}

bool dequantize(Launch& launch, const Dequantize& op) {
  const QuantizedWeights& weights = op.weights;
  Floats<16> levels{};
  std::copy_n(levels_of(weights.format).begin(), 16, levels.at);
  dispatch_width(
      op.y.dtype(), all_aligned(op.y, weights.codes), [&]<class T, int W>(T, Constant<W>) {
        const auto of_bytes = weights.format == Quantization::kFp8
                                  ? dequantize_kernel<T, W, Quantization::kFp8>
                                  : dequantize_kernel<T, W, Quantization::kInt8>;
        launch(
            has_four_bits(weights.format) ? dequantize_kernel<T, W, Quantization::kNf4> : of_bytes,
            {ceil_div(op.y.size(), int64_t{kThreads} * kPacks * W), kThreads}, op.y.as<T>(),
            weights.codes.as<uint8_t>(), weights.scales.as<T>(), op.y.size(), levels);
      });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("packed", dequantize, {"format"})});
});

}  // namespace

}  // namespace kiln::cuda
