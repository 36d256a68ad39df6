#include "cuda/kernels/bias_grad.cuh"
#include "cuda/kernels/reduce.cuh"

namespace kiln::cuda {
namespace {

constexpr int kFinishThreads = 1024;

/// A block for each 32 columns. Its warps share the partial rows.
__global__ void __launch_bounds__(kFinishThreads)
    finish_kernel(const __grid_constant__ PartialSums sums) {
  await_previous_kernel();
  __shared__ float of_warp[kWarp][kWarp + 1];
  const unsigned lane = threadIdx.x % kWarp;
  const unsigned warp = threadIdx.x / kWarp;
  const int64_t width = sums.cols * sums.destinations;
  const int64_t first = int64_t{blockIdx.x} * kWarp;
  float sum = 0;
  if (first + lane < width) {
#pragma unroll 8
    for (int64_t row = warp; row < sums.count; row += kWarp) sum += sums.row(row)[first + lane];
  }
  of_warp[warp][lane] = sum;
  __syncthreads();
  sum = warp_reduce<Add>(of_warp[lane][warp]);
  const int64_t column = first + warp;
  if (lane != 0 || column >= width) return;
  const GradRef& to = sums.to[column / sums.cols];
  if (to.data != nullptr) to.put(column % sums.cols, sum);
}

/// A block for each 32 packs of columns and each partial row.
template <class T, int W>
__global__ void __launch_bounds__(1024)
    partial_kernel(PartialSums sums, const T* dy, int64_t rows) {
  await_previous_kernel();
  const int64_t strips = ceil_div(sums.cols, int64_t{kWarp} * W);
  const int64_t part = blockIdx.x / strips;
  const int64_t column = (blockIdx.x % strips * kWarp + threadIdx.x % kWarp) * W;
  const int64_t warps = blockDim.x / kWarp;
  Floats<W> sum{};
  if (column < sums.cols) {
#pragma unroll 4
    for (int64_t row = part * warps + threadIdx.x / kWarp; row < rows; row += sums.count * warps) {
      sum += Pack<T, W>::load(dy + row * sums.cols + column).floats();
    }
  }
  auto* of_thread = shared_memory<Floats<W>>();
  of_thread[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= kWarp || column >= sums.cols) return;
  for (unsigned other = threadIdx.x + kWarp; other < blockDim.x; other += kWarp) {
    sum += of_thread[other];
  }
  Pack<float, W>::of(sum).store(sums.row(part) + column);
}

bool bias_grad_packed(Launch& launch, const BiasGrad& op) {
  sum_columns(launch, op, launch.block_size(256));
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("packed", bias_grad_packed, {"accumulate"})});
});

}  // namespace

PartialSums make_partial_sums(const Launch& launch, int64_t count, int64_t cols,
                              std::initializer_list<Tensor> destinations, bool accumulate) {
  PartialSums sums{nullptr, count, cols, 0, {}};
  for (const Tensor& to : destinations) sums.to[sums.destinations++] = GradRef::of(to, accumulate);
  sums.data = launch.scratch<float>(count * sums.destinations * sums.cols);
  return sums;
}

void finish_column_sums(const Launch& launch, const PartialSums& sums) {
  if (std::ranges::none_of(sums.to, [](const GradRef& to) { return to.data != nullptr; })) return;
  launch(finish_kernel,
         {ceil_div(sums.cols * sums.destinations, kWarp), kFinishThreads, 0, Start::kEarly}, sums);
}

void sum_columns(const Launch& launch, const BiasGrad& op, int threads) {
  if (!op.dbias) return;
  dispatch_width(op.dy.dtype(), rows_are_packed(op.dy), [&]<class T, int W>(T, Constant<W>) {
    const int64_t strips = ceil_div(op.dy.cols(), int64_t{kWarp} * W);
    const int64_t resident = int64_t{launch.multiprocessors()} * (1024 / threads);
    const int64_t parts =
        std::clamp<int64_t>(resident / strips, 1, ceil_div(op.dy.rows(), threads / kWarp));
    const PartialSums sums =
        make_partial_sums(launch, parts, op.dy.cols(), {op.dbias}, op.accumulate);
    launch(partial_kernel<T, W>, {strips * parts, threads, int64_t{threads} * W * 4, Start::kEarly},
           sums, op.dy.as<T>(), op.dy.rows());
    finish_column_sums(launch, sums);
  });
}

}  // namespace kiln::cuda
