#include "cuda/kernels/warp_rows.cuh"
#include "ops/row_copies.h"

namespace kiln::cuda {
namespace {

constexpr int kSumThreads = 256;

/// A block for each row.
template <class T, int W>
__global__ void __launch_bounds__(kSumThreads)
    sum_copies_kernel(T* y, const T* x, const int32_t* firsts, const int32_t* nexts, int cols) {
  await_previous_kernel();
  const int first = firsts[blockIdx.x];
  for (auto col = static_cast<int>(threadIdx.x) * W; col < cols; col += kSumThreads * W) {
    Floats<W> sum{};
    for (int64_t copy = first; copy != kIdleRow; copy = nexts[copy])
      sum += Pack<T, W>::load(x + copy * cols + col).floats();
    Pack<T, W>::of(sum).store(y + int64_t{blockIdx.x} * cols + col);
  }
}

bool sum_copies(Launch& launch, const SumCopies& op) {
  dispatch_width(op.y.dtype(), rows_are_packed(op.y, op.x), [&]<class T, int W>(T, Constant<W>) {
    launch(sum_copies_kernel<T, W>, {op.y.rows(), kSumThreads, 0, Start::kEarly}, op.y.as<T>(),
           op.x.as<T>(), op.firsts.as<int32_t>(), op.nexts.as<int32_t>(),
           static_cast<int>(op.y.cols()));
  });
  return true;
}

template <class T, int W>
__global__ void __launch_bounds__(kWarpRowThreads)
    scale_each_row_kernel(T* x, const float* factors, int64_t rows, int cols) {
  await_previous_kernel();
  const int64_t row = warp_row();
  if (row >= rows) return;
  const float factor = factors[row];
  for (int col = lane_index() * W; col < cols; col += kWarp * W) {
    Floats<W> values = Pack<T, W>::load(x + row * cols + col).floats();
#pragma unroll
    for (float& value : values.at) value *= factor;
    Pack<T, W>::of(values).store(x + row * cols + col);
  }
}

bool scale_rows(Launch& launch, const ScaleRows& op) {
  dispatch_width(op.x.dtype(), rows_are_packed(op.x), [&]<class T, int W>(T, Constant<W>) {
    launch(scale_each_row_kernel<T, W>, warp_for_each(op.x.rows()), op.x.as<T>(),
           op.factors.as<float>(), op.x.rows(), static_cast<int>(op.x.cols()));
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("block", sum_copies), variant("warp", scale_rows)});
});

}  // namespace
}  // namespace kiln::cuda
