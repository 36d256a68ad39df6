#include "cuda/kernels/swiglu.cuh"
#include "cuda/kernels/warp_rows.cuh"
#include "ops/gate_rows.h"

namespace kiln::cuda {
namespace {

/// y = x · σ(logit). The backward pass is the same on dy, and also takes its product with `other`.
template <class T, int W>
__global__ void __launch_bounds__(kWarpRowThreads)
    gate_rows_kernel(T* y, const T* x, const float* logits, const T* other, T* dlogits,
                     int64_t rows, int cols) {
  release_next_kernel_if_small();
  await_previous_kernel();
  const int64_t row = warp_row();
  if (row >= rows) return;
  const float opening = sigmoid_for<float>(logits[row]);
  float sum = 0;
#pragma unroll 4
  for (int64_t at = row * cols + lane_index() * W; at < (row + 1) * cols; at += kWarp * W) {
    Floats<W> values = Pack<T, W>::load(x + at).floats();
    const Floats<W> others = other != nullptr ? Pack<T, W>::load(other + at).floats() : Floats<W>{};
#pragma unroll
    for (int i = 0; i < W; ++i) sum += (values[i] *= opening) * others[i];
    Pack<T, W>::of(values).store(y + at);
  }
  sum = warp_reduce<Add>(sum);
  if (dlogits != nullptr && lane_index() == 0)
    dlogits[row] = sum * sigmoid_for<float>(-logits[row]);
}

bool backward(Launch& launch, const GateRowsBackward& op) {
  dispatch_width(op.dy.dtype(), rows_are_packed(op.dy, op.x, op.dx),
                 [&]<class T, int W>(T, Constant<W>) {
                   launch(gate_rows_kernel<T, W>, warp_for_each(op.dy.rows()), op.dx.as<T>(),
                          op.dy.as<T>(), op.logits.as<float>(), op.x.as<T>(), op.dlogits.as<T>(),
                          op.dy.rows(), static_cast<int>(op.dy.cols()));
                 });
  return true;
}

bool forward(Launch& launch, const GateRows& op) {
  return backward(launch, {op.x, {}, op.logits, op.y, {}});
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("packed", forward), variant("packed", backward)});
});

}  // namespace
}  // namespace kiln::cuda
