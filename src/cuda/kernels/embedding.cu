#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"
#include "ops/embedding.h"

namespace kiln::cuda {
namespace {

/// A warp for each token.
template <class T, int W>
__global__ void __launch_bounds__(1024)
    embedding_kernel(T* __restrict__ y, const int32_t* tokens, const int32_t* positions,
                     const T* __restrict__ wte, const T* __restrict__ wpe, int64_t rows,
                     int64_t seq, int channels) {
  await_previous_kernel();
  const int64_t row = thread_index() / kWarp;
  if (row >= rows) return;
  const T* token_row = wte + int64_t{tokens[row]} * channels;
  const int64_t position = positions != nullptr ? positions[row] : row % seq;
#pragma unroll 3
  for (int c = static_cast<int>(threadIdx.x % kWarp) * W; c < channels; c += kWarp * W) {
    Floats<W> sum = Pack<T, W>::load(token_row + c).floats();
    if (wpe != nullptr) sum += Pack<T, W>::load(wpe + position * channels + c).floats();
    Pack<T, W>::of(sum).store(y + row * channels + c);
  }
}

bool embedding_packed(Launch& launch, const Embedding& op) {
  const int threads = launch.block_size(256);
  const Grid grid{ceil_div(op.y.rows() * kWarp, threads), threads, 0, Start::kEarly};
  dispatch_width(op.y.dtype(), rows_are_packed(op.y, op.wte, op.wpe),
                 [&]<class T, int W>(T, Constant<W>) {
                   launch(embedding_kernel<T, W>, grid, op.y.as<T>(), op.tokens.as<int32_t>(),
                          op.positions.as<int32_t>(), op.wte.as<T>(), op.wpe.as<T>(), op.y.rows(),
                          op.tokens.cols(), static_cast<int>(op.y.cols()));
                 });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("packed", embedding_packed, {"positions", "no wpe"})});
});

}  // namespace
}  // namespace kiln::cuda
