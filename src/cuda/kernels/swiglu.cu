#include "cuda/kernels/swiglu.cuh"
#include "ops/swiglu.h"

namespace kiln::cuda {
namespace {

/// A thread's pack of y, and where its gate lies in x. The blocks of a row follow each other.
struct Place {
  template <int W>
  __device__ static Place of(int width) {
    const unsigned per_row = (width / W + blockDim.x - 1) / blockDim.x;
    const int64_t row = blockIdx.x / per_row;
    const auto col = static_cast<int>((blockIdx.x % per_row * blockDim.x + threadIdx.x) * W);
    return {row * width + col, 2 * row * width + col, col < width};
  }

  int64_t in_y, in_x;
  bool is_inside;
};

template <class T, int W, bool IsGelu>
__global__ void __launch_bounds__(1024) forward_kernel(T* y, const T* x, int width) {
  release_next_kernel_if_small();
  await_previous_kernel();
  const Place at = Place::of<W>(width);
  if (!at.is_inside) return;
  const auto gate = Pack<T, W>::load(x + at.in_x);
  const auto up = Pack<T, W>::load(x + at.in_x + width);
  Floats<W> result;
#pragma unroll
  for (int i = 0; i < W; ++i) result[i] = SwigluPoint<T, IsGelu>(gate[i], up[i]).y();
  Pack<T, W>::of(result).store(y + at.in_y);
}

template <class T, int W, bool IsGelu>
__global__ void __launch_bounds__(1024)
    backward_kernel(T* dx, T* y, const T* dy, const T* x, int width) {
  await_previous_kernel();
  const Place at = Place::of<W>(width);
  if (!at.is_inside) return;
  const auto gate = Pack<T, W>::load(x + at.in_x);
  const auto up = Pack<T, W>::load(x + at.in_x + width);
  const auto d = Pack<T, W>::load(dy + at.in_y);
  Floats<W> dgate;
  Floats<W> dup;
  Floats<W> result;
#pragma unroll
  for (int i = 0; i < W; ++i) {
    const SwigluPoint<T, IsGelu> point(gate[i], up[i]);
    dgate[i] = point.dgate(d[i]);
    dup[i] = point.dup(d[i]);
    result[i] = point.y();
  }
  if (y != nullptr) Pack<T, W>::of(result).store(y + at.in_y);
  Pack<T, W>::of(dgate).store(dx + at.in_x);
  Pack<T, W>::of(dup).store(dx + at.in_x + width);
}

Grid grid_for(const Launch& launch, const Tensor& y, int pack_width) {
  const int64_t packs = y.cols() / pack_width;
  // Blocks of equal size, up to 256 threads, leave the fewest threads idle at the end of a row.
  const int64_t even = round_up(ceil_div(packs, ceil_div(packs, 256)), 32);
  const int threads = launch.block_size(static_cast<int>(even));
  return {y.rows() * ceil_div(packs, threads), threads, 0, Start::kEarly};
}

bool forward(Launch& launch, const Swiglu& op) {
  dispatch_width(op.y.dtype(), rows_are_packed(op.y, op.x), [&]<class T, int W>(T, Constant<W>) {
    launch(op.gelu ? forward_kernel<T, W, true> : forward_kernel<T, W, false>,
           grid_for(launch, op.y, W), op.y.as<T>(), op.x.as<T>(), static_cast<int>(op.y.cols()));
  });
  return true;
}

bool backward(Launch& launch, const SwigluBackward& op) {
  dispatch_width(op.dy.dtype(), rows_are_packed(op.dy, op.x, op.dx, op.y),
                 [&]<class T, int W>(T, Constant<W>) {
                   launch(op.gelu ? backward_kernel<T, W, true> : backward_kernel<T, W, false>,
                          grid_for(launch, op.dy, W), op.dx.as<T>(), op.y.as<T>(), op.dy.as<T>(),
                          op.x.as<T>(), static_cast<int>(op.dy.cols()));
                 });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("packed", forward, {"gelu"}),
                                  variant("packed", backward, {"y", "gelu"})});
});

}  // namespace
}  // namespace kiln::cuda
