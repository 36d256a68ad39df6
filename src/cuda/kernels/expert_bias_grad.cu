#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"
#include "ops/expert_matmul.h"

namespace kiln::cuda {
namespace {

constexpr int kWarps = 8;

/// A block for each expert and each 32 packs of columns. Its warps take the rows in turn.
template <class T, int W>
__global__ void __launch_bounds__(kWarps* kWarp)
    bias_grad_kernel(GradRef dbias, const T* dy, const int32_t* starts, int cols, unsigned across) {
  __shared__ Floats<W> of_warp[kWarps][kWarp];
  const unsigned expert = blockIdx.x / across;
  const auto warp = static_cast<int>(threadIdx.x / kWarp);
  const int col = (static_cast<int>(blockIdx.x % across) * kWarp + lane_index()) * W;
  const int64_t end = col < cols ? starts[expert + 1] : 0;
  Floats<W> sum{};
#pragma unroll 4
  for (int64_t row = starts[expert] + warp; row < end; row += kWarps)
    sum += Pack<T, W>::load(dy + row * cols + col).floats();
  of_warp[warp][lane_index()] = sum;
  __syncthreads();
  if (warp > 0 || col >= cols) return;
  for (int other = 1; other < kWarps; ++other) sum += of_warp[other][lane_index()];
  dbias.put(int64_t{expert} * cols + col, sum);
}

bool bias_grad(Launch& launch, const ExpertBiasGrad& op) {
  dispatch_width(
      op.dy.dtype(), rows_are_packed(op.dy, op.dbias), [&]<class T, int W>(T, Constant<W>) {
        const int64_t across = ceil_div(op.dy.cols(), int64_t{kWarp} * W);
        launch(bias_grad_kernel<T, W>, {op.groups.count() * across, kWarps * kWarp},
               GradRef::of(op.dbias, op.accumulate), op.dy.as<T>(), op.groups.starts.as<int32_t>(),
               static_cast<int>(op.dy.cols()), static_cast<unsigned>(across));
      });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("packed", bias_grad, {"granule", "accumulate"})});
});

}  // namespace
}  // namespace kiln::cuda
