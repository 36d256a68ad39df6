#include "cuda/kernels/cast.cuh"
#include "ops/norm.h"

namespace kiln::cuda {
namespace {

template <class T>
struct Problem {
  explicit Problem(const LayerNorm& op)
      : x(op.x.as<T>()),
        branch(op.branch.as<T>()),
        weight(op.weight.as<float>()),
        bias(op.bias.as<float>()),
        sum(op.sum.as<T>()),
        y(op.y.as<T>()),
        mean(op.mean.as<float>()),
        rstd(op.rstd.as<float>()),
        rows(op.x.rows()),
        channels(static_cast<int>(op.x.cols())),
        epsilon(op.epsilon),
        rms(op.rms) {}

  const T *x, *branch;
  const float *weight, *bias;
  T *sum, *y;
  float *mean, *rstd;
  int64_t rows;
  int channels;
  float epsilon;
  bool rms;
};

/// A row that stays in registers, `Packs` for each thread. A warp has the row, or else the block.
/// `store(column, values)` takes the results.
template <int Packs, bool ByBlock = false, class T, class Store>
__device__ void normalise_row(const Problem<T>& p, int64_t row, const Store& store) {
  constexpr int kW = kPackWidth<T>;
  using P = Pack<T, kW>;
  const int64_t base = row * p.channels;
  const int threads = ByBlock ? static_cast<int>(blockDim.x) : kWarp;
  const auto own = static_cast<int>(ByBlock ? threadIdx.x : threadIdx.x % kWarp);
  const auto for_packs = [&](const auto& body) {
#pragma unroll
    for (int i = 0; i < Packs; ++i) {
      const int c = (i * threads + own) * kW;
      if (c < p.channels) body(i, c);
    }
  };
  const auto mean_of = [&](float part) {
    return (ByBlock ? block_reduce<Add>(part) : warp_reduce<Add>(part)) /
           static_cast<float>(p.channels);
  };

  P x[Packs];
  for_packs([&](int i, int c) { x[i] = P::load(p.x + base + c); });
  if (p.branch != nullptr) {
    P branch[Packs];
    for_packs([&](int i, int c) { branch[i] = P::load(p.branch + base + c); });
    for_packs([&](int i, int c) {
      x[i] = rounded_sum(x[i], branch[i]);
      x[i].store(p.sum + base + c);
    });
  }
  float total = 0;
  for_packs([&](int i, int) {
#pragma unroll
    for (int j = 0; j < kW; ++j) total += x[i][j];
  });
  const float mean = p.rms ? 0 : mean_of(total);
  float squares = 0;
  for_packs([&](int i, int) {
#pragma unroll
    for (int j = 0; j < kW; ++j) squares += (x[i][j] - mean) * (x[i][j] - mean);
  });
  const float rstd = rsqrtf(mean_of(squares) + p.epsilon);
  for_packs([&](int i, int c) {
    const auto weight = Pack<float, kW>::load(p.weight + c);
    const auto bias = p.bias != nullptr ? Pack<float, kW>::load(p.bias + c) : Pack<float, kW>{};
    Floats<kW> y;
#pragma unroll
    for (int j = 0; j < kW; ++j) y[j] = (x[i][j] - mean) * rstd * weight[j] + bias[j];
    store(c, y);
  });
  if (own == 0) {
    if (p.mean != nullptr) p.mean[row] = mean;
    p.rstd[row] = rstd;
  }
}

template <int Packs, bool ByBlock = false, class T>
__device__ void normalise_row(const Problem<T>& p, int64_t row) {
  normalise_row<Packs, ByBlock>(p, row, [&](int c, const Floats<kPackWidth<T>>& y) {
    Pack<T, kPackWidth<T>>::of(y).store(p.y + row * p.channels + c);
  });
}

template <class T, int Packs, int MaxThreads>
__global__ void __launch_bounds__(MaxThreads) in_registers_kernel(Problem<T> p) {
  release_next_kernel_if_small();
  await_previous_kernel();
  const int64_t row = thread_index() / kWarp;
  if (row < p.rows) normalise_row<Packs>(p, row);
}

constexpr int kWidePacks = 4;

template <class T>
__global__ void __launch_bounds__(1024) wide_kernel(Problem<T> p) {
  release_next_kernel_if_small();
  await_previous_kernel();
  normalise_row<kWidePacks, true>(p, blockIdx.x);
}

constexpr int kCastingThreads = 256;

template <int Packs>
__global__ void __launch_bounds__(kCastingThreads, 16 / Packs)
    casting_kernel(Problem<bf16> p, CastRef cast) {
  await_previous_kernel();
  auto* staged = shared_memory<uint2>();
  const float factor = cast.scale->factor;
  float largest = 0;
  const int64_t first = int64_t{blockIdx.x} * kStagedRows;
  for (auto i = static_cast<int>(threadIdx.x / kWarp); i < kStagedRows && first + i < p.rows;
       i += kCastingThreads / kWarp) {
    normalise_row<Packs>(p, first + i, [&](int c, const Floats<8>& y) {
      staged[(i * p.channels + c) / 8] = to_fp8_pack<DType::kE4M3>(y, factor, largest);
    });
  }
  store_staged(cast, staged, first);
  cast.report(largest);
}

/// A warp for each row, which it reads three times, one element at a time. Any width works.
template <class T>
__global__ void __launch_bounds__(1024) simple_kernel(Problem<T> p) {
  const int64_t row = thread_index() / kWarp;
  if (row >= p.rows) return;
  const int64_t base = row * p.channels;
  const auto lane = static_cast<int>(threadIdx.x % kWarp);
  const T* x = (p.branch != nullptr ? p.sum : p.x) + base;
  float total = 0;
  for (int c = lane; c < p.channels; c += kWarp) {
    if (p.branch != nullptr) {
      p.sum[base + c] = static_cast<float>(p.x[base + c]) + static_cast<float>(p.branch[base + c]);
    }
    total += static_cast<float>(x[c]);
  }
  const float mean = p.rms ? 0 : warp_reduce<Add>(total) / static_cast<float>(p.channels);
  float squares = 0;
  for (int c = lane; c < p.channels; c += kWarp) {
    squares += (static_cast<float>(x[c]) - mean) * (static_cast<float>(x[c]) - mean);
  }
  const float rstd = rsqrtf(warp_reduce<Add>(squares) / static_cast<float>(p.channels) + p.epsilon);
  for (int c = lane; c < p.channels; c += kWarp) {
    p.y[base + c] = (static_cast<float>(x[c]) - mean) * rstd * p.weight[c] +
                    (p.bias != nullptr ? p.bias[c] : 0);
  }
  if (lane == 0) {
    if (p.mean != nullptr) p.mean[row] = mean;
    p.rstd[row] = rstd;
  }
}

int64_t packs_for_lane(const LayerNorm& op) {
  return ceil_div(op.x.cols() * size_of(op.x.dtype()), int64_t{16} * kWarp);
}

bool is_packed(const LayerNorm& op) {
  return rows_are_packed(op.x, op.branch, op.weight, op.bias, op.sum, op.y);
}

bool fits_registers(const LayerNorm& op) { return packs_for_lane(op) <= 8 && is_packed(op); }

bool staged(Launch& launch, const Fp8LayerNorm& op) {
  const Tensor& x = op.plain.x;
  const int64_t shared_bytes = kStagedRows * x.cols();
  if (!fits_registers(op.plain) || !fits_patches(x, op.cast) || op.plain.y ||
      shared_bytes > launch.shared_limit())
    return false;
  launch(packs_for_lane(op.plain) <= 4 ? casting_kernel<4> : casting_kernel<8>,
         {ceil_div(x.rows(), kStagedRows), kCastingThreads, shared_bytes, Start::kEarly},
         Problem<bf16>(op.plain), CastRef::of(op.cast, x));
  return true;
}

bool in_registers(Launch& launch, const LayerNorm& op) {
  if (!fits_registers(op)) return false;
  const int threads = launch.block_size(128);
  dispatch(op.x.dtype(), [&]<class T>(T) {
    // Eight packs of two tensors need more than the 64 registers that 1024 threads can each have.
    auto* of_eight =
        threads <= 512 ? in_registers_kernel<T, 8, 512> : in_registers_kernel<T, 8, 1024>;
    launch(packs_for_lane(op) <= 4 ? in_registers_kernel<T, 4, 1024> : of_eight,
           {ceil_div(op.x.rows() * kWarp, threads), threads, 0, Start::kEarly}, Problem<T>(op));
  });
  return true;
}

/// A block for each row that is too wide for one warp's registers.
bool wide(Launch& launch, const LayerNorm& op) {
  const int64_t threads = kWarp * ceil_div(packs_for_lane(op), kWidePacks);
  if (threads > 1024 || !is_packed(op)) return false;
  dispatch(op.x.dtype(), [&]<class T>(T) {
    launch(wide_kernel<T>, {op.x.rows(), static_cast<int>(threads), 0, Start::kEarly},
           Problem<T>(op));
  });
  return true;
}

bool simple(Launch& launch, const LayerNorm& op) {
  const int threads = launch.block_size(256);
  dispatch(op.x.dtype(), [&]<class T>(T) {
    launch(simple_kernel<T>, {ceil_div(op.x.rows() * kWarp, threads), threads}, Problem<T>(op));
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kGeneric,
      {variant("in_registers", in_registers, {"branch", "bias", "sum", "mean", "epsilon", "rms"}),
       variant("wide", wide, {"branch", "bias", "sum", "mean", "epsilon", "rms"}),
       variant("simple", simple, {"branch", "bias", "sum", "mean", "epsilon", "rms"},
               Use::kLastResort),
       variant("staged", staged, {"branch", "bias", "sum", "mean", "epsilon", "rms", "no y"})});
});

}  // namespace
}  // namespace kiln::cuda
