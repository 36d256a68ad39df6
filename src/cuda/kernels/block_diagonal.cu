#include "cuda/kernels/pack.cuh"
#include "ops/block_diagonal.h"

namespace kiln::cuda {
namespace {

constexpr int kThreads = 256;

/// A thread takes one element of the matrix.
struct Diagonal {
  BlockRows places;
  int64_t size, cols;
  float factor;

  /// The element's index in the stacked blocks, or -1.
  [[nodiscard]] __device__ int64_t stacked(int64_t index) const {
    const int64_t width = cols / places.count;
    const int64_t row = places.stacked_row(index / cols, index % cols / width);
    return row < 0 ? -1 : row * width + index % width;
  }
};

template <class T>
__global__ void forward_kernel(T* matrix, const T* blocks, Diagonal d) {
  const int64_t index = thread_index();
  if (index >= d.size) return;
  const int64_t from = d.stacked(index);
  matrix[index] = static_cast<T>(from < 0 ? 0 : d.factor * static_cast<float>(blocks[from]));
}

__global__ void backward_kernel(GradRef dblocks, const float* dmatrix, Diagonal d) {
  const int64_t index = thread_index();
  const int64_t to = index < d.size ? d.stacked(index) : -1;
  if (to >= 0) dblocks.put(to, d.factor * dmatrix[index]);
}

bool forward(Launch& launch, const BlockDiagonal& op) {
  dispatch(op.matrix.dtype(), [&]<class T>(T) {
    launch(forward_kernel<T>, {ceil_div(op.matrix.size(), kThreads), kThreads}, op.matrix.as<T>(),
           op.blocks.as<T>(), {op.places, op.matrix.size(), op.matrix.cols(), op.factor});
  });
  return true;
}

bool backward(Launch& launch, const BlockDiagonalBackward& op) {
  launch(backward_kernel, {ceil_div(op.dmatrix.size(), kThreads), kThreads},
         GradRef::of(op.dblocks, op.accumulate), op.dmatrix.as<float>(),
         {op.places, op.dmatrix.size(), op.dmatrix.cols(), op.factor});
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("scalar", forward, {"places", "factor"}),
                                  variant("scalar", backward, {"places", "factor", "accumulate"})});
});

}  // namespace

}  // namespace kiln::cuda
