#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"
#include "ops/global_norm.h"

namespace kiln::cuda {
namespace {

template <class T, int W>
__global__ void __launch_bounds__(1024) squares_kernel(float* of_block, const T* x, int64_t count) {
  await_previous_kernel();
  const int64_t whole = count / W * W;
  const int64_t stride = int64_t{gridDim.x} * blockDim.x * W;
  float sum = 0;
#pragma unroll 4
  for (int64_t at = thread_index() * W; at < whole; at += stride) {
    const Pack<T, W> pack = Pack<T, W>::load(x + at);
#pragma unroll
    for (int j = 0; j < W; ++j) sum += pack[j] * pack[j];
  }
  if (whole + thread_index() < count) {
    const float tail = x[whole + thread_index()];
    sum += tail * tail;
  }
  sum = block_reduce<Add>(sum);
  if (threadIdx.x == 0) of_block[blockIdx.x] = sum;
}

__global__ void root_kernel(float* norm, const float* of_block, int64_t blocks) {
  await_previous_kernel();
  float sum = 0;
  for (int64_t i = threadIdx.x; i < blocks; i += blockDim.x) sum += of_block[i];
  sum = block_reduce<Add>(sum);
  if (threadIdx.x == 0) *norm = sqrtf(sum);
}

bool global_norm_packed(Launch& launch, const GlobalNorm& op) {
  const int threads = launch.block_size(512);
  const int64_t blocks = std::min(int64_t{launch.multiprocessors()} * (2048 / threads),
                                  ceil_div(op.x.size(), threads));
  auto* of_block = launch.scratch<float>(blocks);
  dispatch_width(op.x.dtype(), all_aligned(op.x), [&]<class T, int W>(T, Constant<W>) {
    launch(squares_kernel<T, W>, {blocks, threads, 0, Start::kEarly}, of_block, op.x.as<T>(),
           op.x.size());
  });
  launch(root_kernel, {1, 512, 0, Start::kEarly}, op.norm.as<float>(), of_block, blocks);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("packed", global_norm_packed)});
});

}  // namespace
}  // namespace kiln::cuda
