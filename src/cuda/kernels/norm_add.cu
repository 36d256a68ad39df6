#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"
#include "ops/norm_add.h"

namespace kiln::cuda {
namespace {

template <class T>
struct Problem {
  const T *x, *skip;
  const float *weight, *multiplier;
  T* y;
  float* rstd;
  int channels;
  float epsilon;
};

/// A block for each row. A thread keeps its first pack of each input, which for most widths is all.
template <class T, int W>
__global__ void __launch_bounds__(1024) norm_add_kernel(Problem<T> p) {
  using P = Pack<T, W>;
  const int64_t base = int64_t{blockIdx.x} * p.channels;
  const int own = static_cast<int>(threadIdx.x) * W;
  const int stride = static_cast<int>(blockDim.x) * W;
  const int first = min(own, p.channels - W);
  release_next_kernel_if_small();
  if (blockIdx.x == 0) bring_to_l2(p.weight + first);
  await_previous_kernel();
  const P first_x = P::load(p.x + base + first);
  const P first_skip = P::load(p.skip + base + first);
  const auto first_weight = Pack<float, W>::load(p.weight + first);
  const float multiplier = p.multiplier != nullptr ? *p.multiplier : 1;
  float squares = 0;
  for (int c = own; c < p.channels; c += stride) {
    const P x = c == own ? first_x : P::load(p.x + base + c);
#pragma unroll
    for (int i = 0; i < W; ++i) squares += x[i] * x[i];
  }
  const float rstd =
      rsqrtf(block_reduce<Add>(squares) / static_cast<float>(p.channels) + p.epsilon);
  for (int c = own; c < p.channels; c += stride) {
    const P x = c == own ? first_x : P::load(p.x + base + c);
    const P skip = c == own ? first_skip : P::load(p.skip + base + c);
    const auto weight = c == own ? first_weight : Pack<float, W>::load(p.weight + c);
    Floats<W> y;
#pragma unroll
    for (int i = 0; i < W; ++i) y[i] = (skip[i] + x[i] * rstd * weight[i]) * multiplier;
    P::of(y).store(p.y + base + c);
  }
  if (threadIdx.x == 0) p.rstd[blockIdx.x] = rstd;
}

bool norm_add(Launch& launch, const NormAdd& op) {
  dispatch_width(
      op.x.dtype(), rows_are_packed(op.x, op.skip, op.weight, op.y),
      [&]<class T, int W>(T, Constant<W>) {
        const int threads = launch.block_size(
            static_cast<int>(std::min<int64_t>(round_up(op.x.cols() / W, kWarp), 1024)));
        launch(norm_add_kernel<T, W>, {op.x.rows(), threads, 0, Start::kEarly},
               {op.x.as<T>(), op.skip.as<T>(), op.weight.as<float>(), op.multiplier.as<float>(),
                op.y.as<T>(), op.rstd.as<float>(), static_cast<int>(op.x.cols()), op.epsilon});
      });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("packed", norm_add, {"multiplier", "epsilon"})});
});

}  // namespace
}  // namespace kiln::cuda
