#include "cuda/kernels/matmul.cuh"
#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"
#include "ops/muon.h"

namespace kiln::cuda {
namespace {

constexpr int kThreads = 512;

/// Where the matrices lie. Each has `blocks` blocks to itself.
struct Matrices {
  int64_t size, stride, offset, blocks;

  [[nodiscard]] __device__ int64_t layer() const { return blockIdx.x / blocks; }

  /// Calls body(index in the op's tensors, index in the stack of matrices), for W at a time.
  template <int W, class Body>
  __device__ void for_each(const Body& body) const {
    const int64_t own = layer();
    for (int64_t i = (blockIdx.x % blocks * kThreads + threadIdx.x) * W; i < size;
         i += blocks * kThreads * W) {
      body(own * stride + offset + i, own * size + i);
    }
  }
};

template <class T, class G, int W>
__global__ void __launch_bounds__(kThreads)
    direction_kernel(Matrices where, T* x, float* squares, float* m, const G* grad,
                     const float* norm, AdamWSettings shared, float momentum) {
  const bool apply = isfinite(*norm);
  const float scale = shared.gradient_scale(*norm);
  float sum = 0;
  where.for_each<W>([&](int64_t at, int64_t i) {
    const auto g = Pack<G, W>::load(grad + at);
    Floats<W> average = Pack<float, W>::load(m + at).floats();
    Floats<W> direction;
#pragma unroll
    for (int j = 0; j < W; ++j) {
      direction[j] = MuonRule::advance(average[j], g[j] * scale, momentum);
      sum += direction[j] * direction[j];
    }
    Pack<T, W>::of(direction).store(x + i);
    if (apply) Pack<float, W>::of(average).store(m + at);
  });
  sum = block_reduce<Add>(sum);
  if (threadIdx.x == 0) squares[blockIdx.x] = sum;
}

template <class T, int W>
__global__ void __launch_bounds__(kThreads)
    normalise_kernel(Matrices where, T* x, const float* squares) {
  const float sum = block_reduce<Add>(int64_t{threadIdx.x} < where.blocks
                                          ? squares[where.layer() * where.blocks + threadIdx.x]
                                          : 0);
  const float inverse = 1 / fmaxf(sqrtf(sum), MuonRule::kSmallestNorm);
  where.for_each<W>([&](int64_t /*at*/, int64_t i) {
    Floats<W> values = Pack<T, W>::load(x + i).floats();
#pragma unroll
    for (int j = 0; j < W; ++j) values[j] *= inverse;
    Pack<T, W>::of(values).store(x + i);
  });
}

template <class T, int W>
__global__ void __launch_bounds__(kThreads)
    update_kernel(unsigned /*node*/, MuonRule rule, Matrices where, float* master, bf16* rounded,
                  const T* x, const float* norm) {
  if (!isfinite(*norm)) return;
  where.for_each<W>([&](int64_t at, int64_t i) {
    const auto direction = Pack<T, W>::load(x + i);
    Floats<W> weight = Pack<float, W>::load(master + at).floats();
    Floats<W> coarse;
#pragma unroll
    for (int j = 0; j < W; ++j) {
      weight[j] = rule.updated(weight[j], direction[j]);
      coarse[j] = from_bf16(to_bf16_stochastic(weight[j], rule.rounding.bits16(at + j)));
    }
    Pack<float, W>::of(weight).store(master + at);
    if (rounded != nullptr) Pack<bf16, W>::of(coarse).store(rounded + at);
  });
}

template <class T, int W>
void run_muon(Launch& launch, const Muon& op, const Tensor& x) {
  const int64_t size = op.rows * op.cols;
  const Matrices where{size, op.master.cols(), op.offset,
                       std::min<int64_t>(ceil_div(size, int64_t{kThreads} * W * 4), kThreads)};
  const Grid grid{op.master.rows() * where.blocks, kThreads};
  auto* squares = launch.scratch<float>(grid.blocks);
  dispatch(op.grad.dtype(), [&]<class G>(G) {
    launch(direction_kernel<T, G, W>, grid, where, x.as<T>(), squares, op.m.as<float>(),
           op.grad.as<G>(), op.norm.as<float>(), op.shared, op.settings.momentum);
  });
  launch(normalise_kernel<T, W>, grid, where, x.as<T>(), squares);
  const Tensor workspace = Blas::take_workspace(launch.call());
  const Tensor result =
      orthogonalise(launch.call(), x, [&](const Gemm& gemm) { multiply(launch, gemm, workspace); });
  launch.node(
      update_kernel<T, W>, grid, [op] { return MuonRule::at(op); }, where, op.master.as<float>(),
      op.rounded.as<bf16>(), result.as<T>(), op.norm.as<float>());
}

bool muon_batched(Launch& launch, const Muon& op) {
  const Tensor x = launch.call().scratch({op.master.rows(), op.rows, op.cols},
                                         op.rounded ? DType::kBF16 : DType::kF32);
  const bool packed = all_aligned(op.grad, op.m, op.master, op.rounded) &&
                      op.rows * op.cols % 4 == 0 && op.offset % 4 == 0 && op.master.cols() % 4 == 0;
  dispatch(x.dtype(),
           [&]<class T>(T) { (packed ? run_muon<T, 4> : run_muon<T, 1>)(launch, op, x); });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric,
                 {variant("batched", muon_batched,
                          {"rounded", "offset", "rows", "cols", "settings", "shared", "clock"})});
});

}  // namespace
}  // namespace kiln::cuda
