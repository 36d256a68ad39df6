#include "cuda/kernels/pack.cuh"
#include "ops/block_diagonal.h"

namespace kiln::cuda {
namespace {

constexpr int kThreads = 256;

/// A thread takes W elements of the matrix.
struct Diagonal {
  Diagonal(const BlockRows& rows, const Tensor& matrix, float scale)
      : places(rows),
        size(matrix.size()),
        cols(static_cast<int>(matrix.cols())),
        width(cols / rows.count),
        factor(scale) {}

  /// The element's index in the stacked blocks, or -1.
  [[nodiscard]] __device__ int64_t stacked(int64_t index) const {
    const auto col = static_cast<int>(index % cols);
    const int64_t row = places.stacked_row(index / cols, col / width);
    return row < 0 ? -1 : row * width + col % width;
  }

  template <class T, int W>
  [[nodiscard]] __device__ Floats<W> scaled(const T* from) const {
    Floats<W> values = Pack<T, W>::load(from).floats();
#pragma unroll
    for (int i = 0; i < W; ++i) values[i] *= factor;
    return values;
  }

  BlockRows places;
  int64_t size;
  int cols, width;
  float factor;
};

template <class T, int W>
__global__ void forward_kernel(T* matrix, const T* blocks, const __grid_constant__ Diagonal d) {
  const int64_t index = thread_index() * W;
  const int64_t from = index < d.size ? d.stacked(index) : -1;
  await_previous_kernel();
  if (index < d.size)
    Pack<T, W>::of(from < 0 ? Floats<W>{} : d.scaled<T, W>(blocks + from)).store(matrix + index);
}

template <int W>
__global__ void backward_kernel(GradRef dblocks, const float* dmatrix,
                                const __grid_constant__ Diagonal d) {
  const int64_t index = thread_index() * W;
  const int64_t to = index < d.size ? d.stacked(index) : -1;
  await_previous_kernel();
  if (to >= 0) dblocks.put(to, d.scaled<float, W>(dmatrix + index));
}

Grid grid_for(const Tensor& matrix, int width) {
  return {ceil_div(matrix.size() / width, kThreads), kThreads, 0, Start::kEarly};
}

bool forward(Launch& launch, const BlockDiagonal& op) {
  dispatch_width(op.matrix.dtype(), rows_are_packed(op.blocks, op.matrix),
                 [&]<class T, int W>(T, Constant<W>) {
                   launch(forward_kernel<T, W>, grid_for(op.matrix, W), op.matrix.as<T>(),
                          op.blocks.as<T>(), {op.places, op.matrix, op.factor});
                 });
  return true;
}

bool backward(Launch& launch, const BlockDiagonalBackward& op) {
  dispatch_width(DType::kF32, rows_are_packed(op.dblocks, op.dmatrix),
                 [&]<int W>(auto /*value*/, Constant<W>) {
                   launch(backward_kernel<W>, grid_for(op.dmatrix, W),
                          GradRef::of(op.dblocks, op.accumulate), op.dmatrix.as<float>(),
                          {op.places, op.dmatrix, op.factor});
                 });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("packed", forward, {"places", "factor"}),
                                  variant("packed", backward, {"places", "factor", "accumulate"})});
});

}  // namespace

}  // namespace kiln::cuda
