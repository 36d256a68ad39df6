// With g = dy · weight and x̂ the normalised input: dx = rstd · (g − mean(g) − x̂ · mean(g · x̂)).
// RMSNorm has no mean and no term mean(g). That needs sums along rows, and the parameters'
// gradients need sums down columns.

#include "cuda/kernels/bias_grad.cuh"
#include "cuda/kernels/cast.cuh"
#include "ops/norm.h"

namespace kiln::cuda {
namespace {

template <class T>
struct Problem {
  explicit Problem(const LayerNormBackward& op)
      : dy(op.dy.as<T>()),
        dskip(op.dskip.as<T>()),
        x(op.x.as<T>()),
        weight(op.weight.as<float>()),
        mean(op.mean.as<float>()),
        rstd(op.rstd.as<float>()),
        dx(op.dx.as<T>()),
        rows(op.x.rows()),
        channels(static_cast<int>(op.x.cols())),
        rms(op.rms) {}

  [[nodiscard]] __device__ float mean_of(int64_t row) const { return rms ? 0 : mean[row]; }
  /// RMSNorm subtracts no mean, so its gradient lacks the term that comes from one.
  [[nodiscard]] __device__ float unless_rms(float term) const { return rms ? 0 : term; }

  const T *dy, *dskip, *x;
  const float *weight, *mean, *rstd;
  T* dx;
  int64_t rows;
  int channels;
  bool rms;
};

constexpr int kSums = 3;  // dweight, dbias and dx_bias.
constexpr int kRowsAtOnce = 2;
constexpr int kMaxGroups = 15;  // Each needs a named barrier.

/// A group of warps that works on a row, with a thread for each of its packs.
struct RowGroup {
  __device__ explicit RowGroup(unsigned group_threads)
      : threads(group_threads), index(threadIdx.x / threads), rank(threadIdx.x % threads) {}

  /// Adds up each of the four values over the group. `turn` alternates between calls, so that one
  /// barrier is enough.
  __device__ float4 sum(float4 v, unsigned turn) const {
    __shared__ float4 of_warp[2][kWarp];
    // The first two exchanges leave each quarter of the warp with one value to add up.
    const auto fold = [](float low, float high, int distance) {
      const bool upper = (threadIdx.x & distance) != 0;
      return (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
    };
    const float own = warp_reduce<Add, 8>(fold(fold(v.x, v.z, 16), fold(v.y, v.w, 16), 8));
    if (threadIdx.x % 8 == 0) reinterpret_cast<float*>(of_warp[turn])[threadIdx.x / 8] = own;
    named_barrier(1 + index, threads);
    v = {};
#pragma unroll 1
    for (unsigned warp = index * threads / kWarp; warp < (index + 1) * threads / kWarp; ++warp) {
      const float4 part = of_warp[turn][warp];
      v = {v.x + part.x, v.y + part.y, v.z + part.z, v.w + part.w};
    }
    return v;
  }

  unsigned threads, index, rank;
};

/// Adds the groups' column sums in order, and leaves them as this block's partial row.
template <int W>
__device__ void store_block_sums(const PartialSums& sums, const RowGroup& group,
                                 const Floats<W> (&columns)[kSums], bool active) {
  auto* of_thread = shared_memory<Floats<W>>();
#pragma unroll
  for (int which = 0; which < kSums; ++which) {
    __syncthreads();
    of_thread[threadIdx.x] = columns[which];
    __syncthreads();
    if (group.index > 0 || !active) continue;
    Floats<W> sum{};
    for (unsigned other = group.rank; other < blockDim.x; other += group.threads) {
      sum += of_thread[other];
    }
    Pack<float, W>::of(sum).store(sums.row(blockIdx.x, which) + group.rank * W);
  }
}

/// One thread's pack of one row. All zeros stand for a row or a column past the end.
template <class T>
struct RowPack {
  static constexpr int kW = kPackWidth<T>;
  using P = Pack<T, kW>;
  P dy{}, x{}, dskip{};
  float mean = 0, rstd = 0;

  __device__ void load(const Problem<T>& p, int64_t row, int c) {
    dy = P::load(p.dy + row * p.channels + c);
    x = P::load(p.x + row * p.channels + c);
    if (p.dskip != nullptr) dskip = P::load(p.dskip + row * p.channels + c);
    mean = p.mean_of(row);
    rstd = p.rstd[row];
  }

  /// Adds to the parameters' gradients, and returns this pack's part of Σ g and Σ g · x̂.
  __device__ float2 add_to(Floats<kW>& dweight, Floats<kW>& dbias, const Floats<kW>& weight) const {
    float2 sums{};
#pragma unroll
    for (int j = 0; j < kW; ++j) {
      const float dy_x = dy[j] * fmaf(x[j], rstd, -mean * rstd);
      sums.x += dy[j] * weight[j];
      sums.y += dy_x * weight[j];
      dweight[j] += dy_x;
      dbias[j] += dy[j];
    }
    return sums;
  }

  /// Expanded as a polynomial in x, so that x̂ need not stay in registers across the barrier.
  [[nodiscard]] __device__ Floats<kW> dx(const Floats<kW>& weight, float g_mean,
                                         float gx_mean) const {
    const float slope = -rstd * gx_mean;
    const float offset = -g_mean - mean * slope;
    Floats<kW> result;
#pragma unroll
    for (int j = 0; j < kW; ++j) {
      result[j] = fmaf(fmaf(dy[j], weight[j], fmaf(x[j], slope, offset)), rstd, dskip[j]);
    }
    return result;
  }
};

/// Brings later rows into L2, since a block's own loads keep too few bytes in flight to use
/// memory's bandwidth.
template <class T>
__device__ void prefetch_rows(const Problem<T>& p, int64_t row, int col) {
  if (row + 1 >= p.rows) return;
  const int64_t next = row * p.channels + kRowsAtOnce * col;
  bring_to_l2(p.dy + next);
  bring_to_l2(p.x + next);
  if (p.dskip != nullptr) bring_to_l2(p.dskip + next);
  if (!p.rms) bring_to_l2(p.mean + row);
  bring_to_l2(p.rstd + row);
}

/// The row that a group takes after this one, when its block stages the rows from `first` on.
__device__ int64_t next_staged_row(int64_t row, int64_t first, int64_t groups, unsigned group) {
  const int64_t next = row + groups * kRowsAtOnce;
  const int64_t own_first = first + int64_t{gridDim.x} * kStagedRows + group * kRowsAtOnce;
  return next < first + kStagedRows ? next : own_first;
}

/// One pass over memory. A thread keeps its columns from row to row, so their sums stay in its
/// registers, and few of those however wide the model is.
template <class T, int MaxThreads, bool Casts = false>
__global__ void __launch_bounds__(MaxThreads, 1)
    one_pass_kernel(Problem<T> p, PartialSums sums, unsigned group_threads, CastRef cast) {
  constexpr int kW = kPackWidth<T>;
  using P = Pack<T, kW>;
  await_previous_kernel();
  const RowGroup group(group_threads);
  const int64_t groups = blockDim.x / group_threads;
  const int c = static_cast<int>(group.rank) * kW;
  const bool active = c < p.channels;
  const Floats<kW> weight = active ? Pack<float, kW>::load(p.weight + c).floats() : Floats<kW>{};
  const float per_channel = 1 / static_cast<float>(p.channels);
  Floats<kW> columns[kSums]{};
  const float factor = Casts ? cast.scale->factor : 0;
  float largest = 0;
  const auto store = [&](int64_t row, const RowPack<T>& pack, float g_sum, float gx_sum) {
    const Floats<kW> dx = pack.dx(weight, p.unless_rms(g_sum * per_channel), gx_sum * per_channel);
    columns[2] += dx;
    P::of(dx).store(p.dx + row * p.channels + c);
    if constexpr (Casts) {
      shared_memory<uint2>()[(row % kStagedRows * p.channels + c) / kW] =
          to_fp8_pack<DType::kE5M2>(dx, factor, largest);
    }
  };

  static_assert(kRowsAtOnce == 2);
  unsigned turn = 0;
  const auto take_rows = [&](int64_t row, int64_t next_row) {
    if (active) prefetch_rows(p, next_row, c);
    const bool has_second = active && row + 1 < p.rows;
    RowPack<T> first;
    RowPack<T> second;
    if (active) first.load(p, row, c);
    if (has_second) second.load(p, row + 1, c);

    const float2 a = first.add_to(columns[0], columns[1], weight);
    const float2 b = second.add_to(columns[0], columns[1], weight);
    const float4 totals = group.sum({a.x, a.y, b.x, b.y}, turn);

    if (active) store(row, first, totals.x, totals.y);
    if (has_second) store(row + 1, second, totals.z, totals.w);
    turn ^= 1U;
  };
  if constexpr (Casts) {
    for (int64_t first = int64_t{blockIdx.x} * kStagedRows; first < p.rows;
         first += int64_t{gridDim.x} * kStagedRows) {
      for (int64_t row = first + group.index * kRowsAtOnce; row < min(first + kStagedRows, p.rows);
           row += groups * kRowsAtOnce)
        take_rows(row, next_staged_row(row, first, groups, group.index));
      store_staged(cast, shared_memory<uint2>(), first);
      __syncthreads();
    }
    cast.report(largest);
  } else {
    const int64_t stride = gridDim.x * groups * kRowsAtOnce;
    for (int64_t row = (blockIdx.x * groups + group.index) * kRowsAtOnce; row < p.rows;
         row += stride)
      take_rows(row, row + stride);
  }
  store_block_sums(sums, group, columns, active);
}

bool launch_one_pass(Launch& launch, const LayerNormBackward& op, const Fp8Tensor& cast) {
  const int64_t group_threads = round_up(op.x.cols() * size_of(op.x.dtype()) / 16, kWarp);
  if (!rows_are_packed(op.x, op.dy, op.dskip, op.weight, op.dx) || group_threads > 1024)
    return false;
  // 640 threads can have 96 registers each, and so many fill a multiprocessor.
  constexpr int kRoomy = 640;
  const int64_t groups = std::clamp<int64_t>(launch.block_size(256) / group_threads, 1, kMaxGroups);
  const auto threads = static_cast<int>(groups * group_threads);
  const int64_t shared_bytes =
      std::max(threads * (64 / size_of(op.x.dtype())), cast ? kStagedRows * op.x.cols() : 0);
  if (cast && (threads > kRoomy || shared_bytes + 1024 > launch.shared_limit())) return false;
  const int64_t blocks = std::min(int64_t{launch.multiprocessors()} * std::max(1, kRoomy / threads),
                                  ceil_div(op.x.rows(), cast ? kStagedRows : groups * kRowsAtOnce));
  const PartialSums sums = make_partial_sums(launch, blocks, op.x.cols(),
                                             {op.dweight, op.dbias, op.dx_bias}, op.accumulate);
  dispatch(op.x.dtype(), [&]<class T>(T) {
    auto* kernel = threads <= kRoomy ? one_pass_kernel<T, kRoomy> : one_pass_kernel<T, 1024>;
    if (cast) kernel = one_pass_kernel<T, kRoomy, std::is_same_v<T, bf16>>;
    launch(kernel, {blocks, threads, shared_bytes, Start::kEarly}, Problem<T>(op), sums,
           static_cast<unsigned>(group_threads), CastRef::of(cast, op.x));
  });
  finish_column_sums(launch, sums);
  return true;
}

bool one_pass(Launch& launch, const LayerNormBackward& op) {
  return launch_one_pass(launch, op, {});
}

bool staged(Launch& launch, const Fp8LayerNormBackward& op) {
  return fits_patches(op.plain.x, op.cast) && launch_one_pass(launch, op.plain, op.cast);
}

/// A warp for each row.
template <class T>
__global__ void __launch_bounds__(1024) rows_kernel(Problem<T> p) {
  const int64_t row = thread_index() / kWarp;
  if (row >= p.rows) return;
  const int64_t base = row * p.channels;
  const auto lane = static_cast<int>(threadIdx.x % kWarp);
  const float rstd = p.rstd[row];
  const float mean = p.mean_of(row);
  const auto g = [&](int c) { return static_cast<float>(p.dy[base + c]) * p.weight[c]; };
  const auto normalised = [&](int c) { return (static_cast<float>(p.x[base + c]) - mean) * rstd; };
  float g_sum = 0;
  float gx_sum = 0;
  for (int c = lane; c < p.channels; c += kWarp) {
    g_sum += g(c);
    gx_sum += g(c) * normalised(c);
  }
  const float g_mean = p.rms ? 0 : warp_reduce<Add>(g_sum) / static_cast<float>(p.channels);
  const float gx_mean = warp_reduce<Add>(gx_sum) / static_cast<float>(p.channels);
  for (int c = lane; c < p.channels; c += kWarp) {
    const float dskip = p.dskip != nullptr ? static_cast<float>(p.dskip[base + c]) : 0;
    p.dx[base + c] = dskip + rstd * (g(c) - g_mean - normalised(c) * gx_mean);
  }
}

/// A thread for each column of each partial row.
template <class T>
__global__ void __launch_bounds__(1024) columns_kernel(Problem<T> p, PartialSums sums) {
  const int64_t part = thread_index() / p.channels;
  const int64_t c = thread_index() % p.channels;
  if (part >= sums.count) return;
  float columns[kSums]{};
  for (int64_t row = part; row < p.rows; row += sums.count) {
    const int64_t at = row * p.channels + c;
    const float dy = p.dy[at];
    columns[0] += dy * (static_cast<float>(p.x[at]) - p.mean_of(row)) * p.rstd[row];
    columns[1] += dy;
    columns[2] += static_cast<float>(p.dx[at]);
  }
  for (int which = 0; which < kSums; ++which) sums.row(part, which)[c] = columns[which];
}

/// Rows, then columns, one element at a time. Any width works.
bool simple(Launch& launch, const LayerNormBackward& op) {
  const int threads = launch.block_size(256);
  const PartialSums sums =
      make_partial_sums(launch, std::min<int64_t>(op.x.rows(), 256), op.x.cols(),
                        {op.dweight, op.dbias, op.dx_bias}, op.accumulate);
  dispatch(op.x.dtype(), [&]<class T>(T) {
    launch(rows_kernel<T>, {ceil_div(op.x.rows() * kWarp, threads), threads}, Problem<T>(op));
    launch(columns_kernel<T>, {ceil_div(sums.count * sums.cols, threads), threads}, Problem<T>(op),
           sums);
  });
  finish_column_sums(launch, sums);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric,
                 {variant("one_pass", one_pass,
                          {"dskip", "mean", "dweight", "dbias", "dx_bias", "rms", "accumulate"}),
                  variant("simple", simple,
                          {"dskip", "mean", "dweight", "dbias", "dx_bias", "rms", "accumulate"},
                          Use::kLastResort),
                  variant("staged", staged,
                          {"dskip", "mean", "dweight", "dbias", "dx_bias", "rms", "accumulate"})});
});

}  // namespace
}  // namespace kiln::cuda
