#include <cuda_pipeline_primitives.h>

#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"
#include "cuda/kernels/swiglu.cuh"
#include "ops/cross_entropy.h"
#include "ops/softcap.h"

namespace kiln::cuda {
namespace {

/// e^(x − shift). For bf16 it is one multiply-add and the hardware's 2ˣ, whose error grows with x
/// but stays far below bf16's rounding.
template <class T>
__device__ float shifted_exp(float x, float shift) {
  return std::is_same_v<T, float> ? expf(x - shift) : fast_exp2(fmaf(x, kLog2E, -shift * kLog2E));
}

struct Problem {
  const int32_t* targets;
  const float* weights;  ///< Null if no gradient is wanted.
  float* losses;
  int cols, vocab;
  float cap;

  template <class T>
  [[nodiscard]] __device__ float capped(float logit) const {
    return cap > 0 ? cap * capped_share<T>(logit, 1 / cap) : logit;
  }
};

/// The capped pack at `column`, with its padding at a value whose exponential is 0.
template <class T, int W>
__device__ Floats<W> without_padding(const Pack<T, W>& pack, int column, const Problem& p) {
  Floats<W> values = pack.floats();
  if (p.cap > 0) {
#pragma unroll
    for (float& value : values.at) value = p.capped<T>(value);
  }
  if (column + W > p.vocab) {
#pragma unroll
    for (int j = 0; j < W; ++j) values[j] = column + j < p.vocab ? values[j] : -INFINITY;
  }
  return values;
}

/// Σ eˣ = e^largest · sum
struct ExpSum {
  float largest, sum;
};

/// Over the row, in one read: each thread keeps a running maximum and a sum relative to it.
template <class T, int W>
__device__ ExpSum sum_of_exps(const T* row, const Problem& p) {
  constexpr int kInFlight = 4;
  const int stride = static_cast<int>(blockDim.x) * W;
  float largest = -1e30F;  // Still finite once it is multiplied by log₂e.
  float sum = 0;
  for (int first = static_cast<int>(threadIdx.x) * W; first < p.cols; first += kInFlight * stride) {
    Pack<T, W> packs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * stride < p.cols) packs[i] = Pack<T, W>::load(row + first + i * stride);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int column = first + i * stride;
      if (column >= p.cols) break;

      const Floats<W> x = without_padding(packs[i], column, p);
      const float before = largest;
#pragma unroll
      for (int j = 0; j < W; ++j) largest = fmaxf(largest, x[j]);
      sum *= shifted_exp<T>(before - largest, 0);
#pragma unroll
      for (int j = 0; j < W; ++j) sum += shifted_exp<T>(x[j], largest);
    }
  }
  const float row_largest = block_reduce<Max>(largest);
  return {row_largest, block_reduce<Add>(sum * shifted_exp<T>(largest - row_largest, 0))};
}

/// Has the whole row in flight at once. Each thread later reads only the packs that it copied.
template <class T, int W>
__device__ const T* copy_to_shared(const T* row, int cols) {
  T* copy = shared_memory<T>();
  for (int column = static_cast<int>(threadIdx.x) * W; column < cols;
       column += static_cast<int>(blockDim.x) * W) {
    if constexpr (W > 1) {
      __pipeline_memcpy_async(copy + column, row + column, sizeof(Pack<T, W>));
    } else {
      copy[column] = row[column];
    }
  }
  __pipeline_commit();
  __pipeline_wait_prior(0);
  return copy;
}

/// A block for each row. If `Cached`, both passes read the row from shared memory.
template <class T, int W, bool Cached>
__global__ void __launch_bounds__(1024) cross_entropy_kernel(Problem p, T* logits) {
  await_previous_kernel();
  T* row = logits + int64_t{blockIdx.x} * p.cols;
  const T* source = Cached ? copy_to_shared<T, W>(row, p.cols) : row;
  const int32_t target = p.targets[blockIdx.x];
  const bool scored = target != kNoTarget;
  // Read before the reductions' barriers, since the second pass overwrites it.
  const float target_logit = scored ? p.capped<T>(row[target]) : 0;
  const auto [largest, sum] = sum_of_exps<T, W>(source, p);
  if (threadIdx.x == 0) p.losses[blockIdx.x] = scored ? largest - target_logit + logf(sum) : 0;
  if (p.weights == nullptr) return;

  const float scale = scored ? p.weights[blockIdx.x] : 0;
  // Dividing by the sum is more exact than adding its log to a largest logit that is far from 0.
  const float factor = scale / sum;
  const int stride = static_cast<int>(blockDim.x) * W;
#pragma unroll 2
  for (int column = static_cast<int>(threadIdx.x) * W; column < p.cols; column += stride) {
    const Floats<W> logits = without_padding(Pack<T, W>::load(source + column), column, p);
    Floats<W> x;
#pragma unroll
    for (int j = 0; j < W; ++j) x[j] = factor * shifted_exp<T>(logits[j], largest);
    if (target >= column && target < column + W) {
#pragma unroll
      for (int j = 0; j < W; ++j) x[j] -= column + j == target ? scale : 0;
    }
    if (p.cap > 0) {  // The slope of tanh is 1 − tanh², and the padding's is taken as 0.
#pragma unroll
      for (int j = 0; j < W; ++j)
        x[j] *= fmaxf(1 - logits[j] * logits[j] * (1 / (p.cap * p.cap)), 0);
    }
    Pack<T, W>::of(x).store(row + column);
  }
}

template <bool Cached>
bool cross_entropy(Launch& launch, const CrossEntropy& op) {
  const int64_t shared = Cached ? op.logits.cols() * size_of(op.logits.dtype()) : 0;

  if (Cached && (!op.loss_weights || shared > launch.shared_limit())) return false;
  const Grid grid{op.logits.rows(), launch.block_size(512), shared, Start::kEarly};
  const Problem p{op.targets.as<int32_t>(),   op.loss_weights.as<float>(),
                  op.losses.as<float>(),      static_cast<int>(op.logits.cols()),
                  static_cast<int>(op.vocab), op.cap};
  dispatch_width(op.logits.dtype(), rows_are_packed(op.logits),
                 [&]<class T, int W>(T, Constant<W>) {
                   launch(cross_entropy_kernel<T, W, Cached>, grid, p, op.logits.as<T>());
                 });
  return true;
}

__global__ void __launch_bounds__(1024) softcap_kernel(float* logits, int64_t count, float cap) {
  release_next_kernel_if_small();
  await_previous_kernel();
  if (const int64_t i = thread_index(); i < count) logits[i] = cap * tanhf(logits[i] / cap);
}

bool softcap(Launch& launch, const Softcap& op) {
  const int threads = launch.block_size(1024);
  launch(softcap_kernel, {ceil_div(op.logits.size(), threads), threads, 0, Start::kEarly},
         op.logits.as<float>(), op.logits.size(), op.cap);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric,
                 {variant("scalar", softcap, {"cap"}),
                  variant("in_shared", cross_entropy<true>, {"loss_weights", "vocab", "cap"}),
                  variant("two_reads", cross_entropy<false>, {"loss_weights", "vocab", "cap"})});
});

}  // namespace
}  // namespace kiln::cuda
