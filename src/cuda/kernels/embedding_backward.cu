// A token's rows of dy must add up in a fixed order. Sorting brings them together in runs, and each
// run's sum has one owner. Work is cut by sorted position and not by run, since in real text a few
// tokens make most of the rows.

#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"
#include "ops/embedding.h"

namespace kiln::cuda {
namespace {

constexpr int kGroupLanes = 16;   // A group covers 256 contiguous bytes of a row: its slice.
constexpr int kGroupEntries = 8;  // Sorted entries for each group, all loaded at once.
constexpr int kCarryThreads = 256;
constexpr int32_t kNoToken = -1;

struct Problem {
  const int32_t* keys;
  const int32_t* places;
  GradRef dwte, dwpe;
  float* carries;  ///< For each token block, its part of a run that an earlier block owns.
  int rows, batch, seq, context, channels;
  int position_blocks, token_blocks, block_entries;
};

template <class T, int W>
__device__ void sum_positions(const Problem& p, const T* dy, int t, int channel) {
  if (t >= p.context || channel >= p.channels || (t >= p.seq && p.dwpe.accumulate)) return;
  Floats<W> sum{};
  const int64_t stride = int64_t{p.seq} * p.channels;
  const T* from = dy + int64_t{t} * p.channels + channel;
#pragma unroll 1
  for (int left = t < p.seq ? p.batch : 0; left > 0; left -= kGroupEntries) {
    Pack<T, W> loaded[kGroupEntries];
#pragma unroll
    for (int i = 0; i < kGroupEntries; ++i, from += stride)
      loaded[i] = i < left ? Pack<T, W>::load(from) : Pack<T, W>{};
#pragma unroll
    for (const Pack<T, W>& pack : loaded) sum += pack.floats();
  }
  p.dwpe.put(int64_t{t} * p.channels + channel, sum);
}

template <class T, int W>
__device__ void sum_tokens(const Problem& p, const T* dy, int block, int channel) {
  // For each thread, the sum of the run that reaches its group from the group before.
  auto* inherited = shared_memory<Floats<W>>();
  auto* first_keys = reinterpret_cast<int32_t*>(inherited + blockDim.x);
  const auto group = static_cast<int>(threadIdx.x / kGroupLanes);
  const int first = block * p.block_entries + group * kGroupEntries;
  const bool active = channel < p.channels;

  // With no branch around them, the loads overlap. What lies past the end is summed and dropped.
  int32_t keys[kGroupEntries];
  Pack<T, W> rows[kGroupEntries];
  const T* column = dy + (active ? channel : 0);
#pragma unroll
  for (int i = 0; i < kGroupEntries; ++i) {
    const int entry = min(first + i, p.rows - 1);
    keys[i] = first + i < p.rows ? p.keys[entry] : kNoToken;
    rows[i] = Pack<T, W>::load(column + int64_t{p.places[entry]} * p.channels);
  }
  bool continues = first > 0 && first < p.rows && p.keys[first - 1] == keys[0];
  first_keys[group] = keys[0];
  // Runs are stored one after the other, so each would wait for its row of dwte in turn.
  const int own = first + static_cast<int>(threadIdx.x % kGroupEntries);
  if (active && own > 0 && own < p.rows && p.keys[own] != p.keys[own - 1])
    bring_to_l2(p.dwte.address(int64_t{p.keys[own]} * p.channels + channel));

  Floats<W> sum{};
  const auto finish_run = [&](int32_t key) {
    if (!active || key == kNoToken) return;
    if (!continues) {
      p.dwte.put(int64_t{key} * p.channels + channel, sum);
    } else if (group > 0) {
      inherited[threadIdx.x] = sum;
    } else {
      Pack<float, W>::of(sum).store(p.carries + int64_t{block} * p.channels + channel);
    }
  };
#pragma unroll
  for (int i = 0; i < kGroupEntries; ++i) {
    sum += rows[i].floats();
    if (i + 1 < kGroupEntries && keys[i + 1] != keys[i]) {
      finish_run(keys[i]);
      sum = {};
      continues = false;
    }
  }

  // The last run may go on in later groups. The first group that has it collects their parts.
  const int32_t key = keys[kGroupEntries - 1];
  const bool collects = !continues || group == 0;
  if (!collects) finish_run(key);
  __syncthreads();
  if (!collects || !active || key == kNoToken) return;
  for (unsigned other = threadIdx.x + kGroupLanes;
       other < blockDim.x && first_keys[other / kGroupLanes] == key; other += kGroupLanes) {
    sum += inherited[other];
  }
  finish_run(key);
}

/// Both sums read all of dy. Blocks are ordered by slice, so that the second read finds it in L2.
template <class T, int W>
__global__ void __launch_bounds__(1024) sorted_kernel(Problem p, const T* dy) {
  await_previous_kernel();
  release_next_kernel();
  const int per_slice = p.position_blocks + p.token_blocks;
  const int block = static_cast<int>(blockIdx.x) % per_slice;
  const int slice = static_cast<int>(blockIdx.x) / per_slice;
  const int channel = (slice * kGroupLanes + static_cast<int>(threadIdx.x % kGroupLanes)) * W;
  if (block < p.position_blocks) {
    const auto t = static_cast<int>((block * blockDim.x + threadIdx.x) / kGroupLanes);
    sum_positions<T, W>(p, dy, t, channel);
  } else {
    sum_tokens<T, W>(p, dy, block - p.position_blocks, channel);
  }
}

/// The first block that carries part of a run adds all of that run's carries. It finds the run
/// while the sums are still being formed.
__global__ void __launch_bounds__(kCarryThreads, 5) carries_kernel(Problem p) {
  constexpr int kAtOnce = 32;
  const int block = static_cast<int>(blockIdx.x) % p.token_blocks;
  const auto c = static_cast<int>(blockIdx.x / p.token_blocks * kCarryThreads + threadIdx.x);
  if (block == 0) await_previous_kernel();  // Or the kernel could end before that one.
  const int first = block * p.block_entries;
  const int32_t key = p.keys[first];
  if (block == 0 || p.keys[first - 1] != key) return;
  if (block > 1 && p.keys[first - p.block_entries - 1] == key) return;
  int end = block;
  for (int found = 1; found > 0; end += found) {
    const int64_t other = end + threadIdx.x;
    const bool same = other < p.token_blocks && p.keys[other * p.block_entries] == key;
    found = __syncthreads_count(same ? 1 : 0);
  }
  await_previous_kernel();
  if (c >= p.channels) return;
  float sum = 0;
  const float* from = p.carries + int64_t{block} * p.channels + c;
#pragma unroll 1
  for (int left = end - block; left > 0; left -= kAtOnce) {
    Floats<kAtOnce> parts;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i, from += p.channels) parts[i] = i < left ? *from : 0;
    for (const float part : parts.at) sum += part;
  }
  p.dwte.put(int64_t{key} * p.channels + c, sum);
}

bool backward_sorted(Launch& launch, const EmbeddingBackward& op) {
  const int threads = launch.block_size(256);
  const int groups = threads / kGroupLanes;
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  const int rows = narrow(op.dy.rows());
  const int channels = narrow(op.dy.cols());
  const int token_blocks = op.dwte ? narrow(ceil_div(rows, int64_t{groups} * kGroupEntries)) : 0;
  const int context = op.dwpe ? narrow(op.dwpe.rows()) : 0;
  const Problem p{op.sorted.as<int32_t>(),
                  op.sorted.as<int32_t>() + rows,
                  GradRef::of(op.dwte, true),
                  GradRef::of(op.dwpe, op.accumulate),
                  launch.scratch<float>(int64_t{std::max(token_blocks, 1)} * channels),
                  rows,
                  narrow(op.tokens.rows()),
                  narrow(op.tokens.cols()),
                  context,
                  channels,
                  narrow(ceil_div(context, groups)),
                  token_blocks,
                  groups * kGroupEntries};
  dispatch_width(op.dy.dtype(), rows_are_packed(op.dy, op.dwte, op.dwpe),
                 [&]<class T, int W>(T, Constant<W>) {
                   const int64_t slices = ceil_div(channels, int64_t{kGroupLanes} * W);
                   launch(sorted_kernel<T, W>,
                          {slices * (p.position_blocks + token_blocks), threads,
                           (int64_t{threads} * W + groups) * 4, Start::kEarly},
                          p, op.dy.as<T>());
                 });
  if (!op.dwte) return true;
  launch(carries_kernel,
         {token_blocks * ceil_div(channels, kCarryThreads), kCarryThreads, 0, Start::kEarly}, p);
  return true;
}

struct Scatter {
  const int32_t* tokens;
  float *dwte, *dwpe;
  int64_t rows, seq, channels;
};

/// A thread for each element of dy. The order of the additions varies, and so do the last bits.
template <class T>
__global__ void atomic_kernel(Scatter s, const T* dy) {
  const int64_t row = thread_index() / s.channels;
  const int64_t c = thread_index() % s.channels;
  if (row >= s.rows) return;
  const float value = dy[thread_index()];
  atomicAdd(s.dwte + s.tokens[row] * s.channels + c, value);
  atomicAdd(s.dwpe + row % s.seq * s.channels + c, value);
}

/// A thread for each channel. It repeats exactly, but leaves most of the GPU idle.
template <class T>
__global__ void per_channel_kernel(Scatter s, const T* dy) {
  const int64_t c = thread_index();
  for (int64_t row = 0; c < s.channels && row < s.rows; ++row) {
    const float value = dy[row * s.channels + c];
    s.dwte[s.tokens[row] * s.channels + c] += value;
    s.dwpe[row % s.seq * s.channels + c] += value;
  }
}

/// The two variants below add one row at a time. A bf16 sum would stop growing, so they need fp32
/// gradients.
template <bool Atomic>
bool backward_scatter(Launch& launch, const EmbeddingBackward& op) {
  if (op.dwte.dtype() != DType::kF32) return false;
  if (!op.accumulate) launch.zero(op.dwpe);
  const int threads = launch.block_size(Atomic ? 256 : 32);
  const Scatter s{op.tokens.as<int32_t>(), op.dwte.as<float>(), op.dwpe.as<float>(), op.dy.rows(),
                  op.tokens.cols(),        op.dy.cols()};
  dispatch(op.dy.dtype(), [&]<class T>(T) {
    launch(Atomic ? atomic_kernel<T> : per_channel_kernel<T>,
           {ceil_div(Atomic ? op.dy.size() : s.channels, threads), threads}, s, op.dy.as<T>());
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(
      Tier::kGeneric,
      {variant("sorted", backward_sorted, {"no dwte", "no dwpe", "accumulate"}),
       variant("atomic", backward_scatter<true>, {"accumulate"}, Use::kOnRequest),
       variant("per_channel", backward_scatter<false>, {"accumulate"}, Use::kOnRequest)});
});

}  // namespace
}  // namespace kiln::cuda
