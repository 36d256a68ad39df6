#include <bit>
#include <cmath>

#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"

namespace kiln::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarp;
constexpr int kInFlight = 4;  // Keys that a thread loads before it uses any.

template <class T, int W>
__global__ void __launch_bounds__(1024) fill_kernel(T* cache, const T* qkv, int64_t qkv_tokens,
                                                    int64_t seq, int64_t capacity, int channels) {
  const int64_t token = blockIdx.x;
  const T* from = qkv + (token % qkv_tokens * 3 + 1) * channels;
  T* to = cache + (token / seq * capacity + token % seq) * 2 * channels;
  for (unsigned c = threadIdx.x * W; c < 2U * channels; c += blockDim.x * W)
    Pack<T, W>::load(from + c).store(to + c);
}

bool fill_packed(Launch& launch, const FillCache& op) {
  const int64_t seq = op.qkv.shape()[1];
  const Grid grid{op.cache.shape()[0] * seq, launch.block_size(256)};
  dispatch_width(op.qkv.dtype(), rows_are_packed(op.qkv, op.cache),
                 [&]<class T, int W>(T, Constant<W>) {
                   launch(fill_kernel<T, W>, grid, op.cache.as<T>(), op.qkv.as<T>(), op.qkv.rows(),
                          seq, op.cache.shape()[1], static_cast<int>(op.qkv.cols() / 3));
                 });
  return true;
}

template <class T>
struct Problem {
  const T* qkv;
  const int32_t* positions;
  T *cache, *y;
  float* long_scores;  ///< For a cache whose scores do not fit in shared memory.
  int heads, size, capacity;
  int lanes;  ///< A team of this many, a power of two, shares each key.
  float scale;
};

/// One head of one row, as one thread sees it.
template <class T, int W>
class Head {
 public:
  using P = Pack<T, W>;

  __device__ explicit Head(const Problem<T>& p)
      : p_(p),
        channels_(p.heads * p.size),
        row_(static_cast<int>(blockIdx.x) / p.heads),
        team_(static_cast<int>(threadIdx.x) / p.lanes),
        teams_(kThreads / p.lanes),
        first_(static_cast<int>(threadIdx.x) % p.lanes * W),
        qkv_(p.qkv + row_ * 3 * channels_ + blockIdx.x % p.heads * p.size),
        cache_(p.cache + row_ * p.capacity * 2 * channels_ + blockIdx.x % p.heads * p.size) {}

  /// The weights have pushed the cache out of L2 since the last token. This is only a hint, so the
  /// position may be stale.
  __device__ void prefetch() const {
    const int end = min(__ldcg(p_.positions + row_), p_.capacity);
    for (auto i = static_cast<int>(threadIdx.x); i < 2 * end; i += kThreads) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(cache_ + i * channels_));
    }
  }

  __device__ void append() {
    position_ = __ldcg(p_.positions + row_);
    // The last teams, since the first have the most keys.
    const int part = teams_ - 1 - team_;
    for (int c = first_; part < 2 && c < p_.size; c += p_.lanes * W) {
      P::load(qkv_ + (1 + part) * channels_ + c)
          .store(cache_ + (2 * position_ + part) * channels_ + c);
    }
  }

  /// Returns the largest that this thread saw.
  __device__ float score(float* scores) const {
    float largest = Max::kNeutral;
    for (int base = 0; base <= position_; base += kInFlight * teams_) {
      const Floats<kInFlight> dots = partial_dots(base);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        float dot = dots[i];
        for (int distance = p_.lanes / 2; distance > 0; distance /= 2)
          dot += __shfl_xor_sync(kAllLanes, dot, distance);
        if (key(base, i) > position_) continue;
        largest = fmaxf(largest, dot * p_.scale);
        if (first_ == 0) scores[key(base, i)] = dot * p_.scale;
      }
    }
    return largest;
  }

  /// Fills `lanes` packs of y from column `from`. `partial` has room for them and for the softmax's
  /// denominator from each warp.
  __device__ void mix(const float* scores, float largest, int from, float* partial) const {
    Floats<W + 1> sums = weighted_values(scores, largest, from + first_);
    const int width = p_.lanes * W;
    float* own = partial + threadIdx.x / kWarp * (width + 1);
    for (int distance = p_.lanes; distance < kWarp; distance *= 2) {
      for (float& sum : sums.at) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    if (static_cast<int>(threadIdx.x % kWarp) < p_.lanes) {
#pragma unroll
      for (int j = 0; j < W; ++j) own[first_ + j] = sums[j];
      if (first_ == 0) own[width] = sums[W];
    }
    __syncthreads();
    if (const auto c = static_cast<int>(threadIdx.x); c < width && from + c < p_.size) {
      float sum = 0;
      float denominator = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        sum += partial[warp * (width + 1) + c];
        denominator += partial[warp * (width + 1) + width];
      }
      p_.y[int64_t{blockIdx.x} * p_.size + from + c] = sum / denominator;
    }
    __syncthreads();
  }

 private:
  [[nodiscard]] __device__ int key(int base, int i) const { return base + i * teams_ + team_; }

  /// Part 0 is the key and 1 the value. The newest come from qkv, not waiting for their store.
  __device__ void load(P (&packs)[kInFlight], int base, int part, int c) const {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int t = key(base, i);
      const T* from =
          t == position_ ? qkv_ + (1 + part) * channels_ : cache_ + (2 * t + part) * channels_;
      packs[i] = t <= position_ && c < p_.size ? P::load(from + c) : P{};
    }
  }

  [[nodiscard]] __device__ Floats<kInFlight> partial_dots(int base) const {
    Floats<kInFlight> dots{};
    for (int c = first_; c < p_.size; c += p_.lanes * W) {
      const P query = P::load(qkv_ + c);
      P keys[kInFlight];
      load(keys, base, 0, c);
#pragma unroll
      for (int i = 0; i < kInFlight * W; ++i) dots[i / W] += query[i % W] * keys[i / W][i % W];
    }
    return dots;
  }

  /// The last element is the sum of the weights.
  [[nodiscard]] __device__ Floats<W + 1> weighted_values(const float* scores, float largest,
                                                         int c) const {
    Floats<W + 1> sums{};
    for (int base = 0; base <= position_; base += kInFlight * teams_) {
      P values[kInFlight];
      load(values, base, 1, c);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float weight = key(base, i) <= position_ ? expf(scores[key(base, i)] - largest) : 0;
#pragma unroll
        for (int j = 0; j < W; ++j) sums[j] += weight * values[i][j];
        sums[W] += weight;
      }
    }
    return sums;
  }

  const Problem<T>& p_;
  int64_t channels_, row_;
  int team_, teams_, first_;
  const T* qkv_;
  T* cache_;
  int position_ = 0;
};

/// A block for each head of each row.
template <class T, int W>
__global__ void __launch_bounds__(kThreads, 2) attend_kernel(const __grid_constant__ Problem<T> p) {
  release_next_kernel();
  auto* partial = shared_memory<float>();
  float* scores = p.long_scores != nullptr ? p.long_scores + int64_t{blockIdx.x} * p.capacity
                                           : partial + kWarps * (p.lanes * W + 1);
  Head<T, W> head(p);
  head.prefetch();
  await_previous_kernel();
  head.append();
  const float largest = block_reduce<Max>(head.score(scores));
  for (int from = 0; from < p.size; from += p.lanes * W) head.mix(scores, largest, from, partial);
}

bool per_head(Launch& launch, const DecodeAttention& op) {
  constexpr int64_t kMostSharedScores = 4096;
  const int64_t size = op.y.cols() / op.heads;
  const int64_t capacity = op.cache.shape()[1];
  const int64_t blocks = op.y.rows() * op.heads;
  const bool is_long = capacity > kMostSharedScores;
  const bool packed = size * size_of(op.y.dtype()) % 16 == 0 && all_aligned(op.qkv, op.cache);
  dispatch_width(op.y.dtype(), packed, [&]<class T, int W>(T, Constant<W>) {
    const int lanes =
        std::min(kWarp, static_cast<int>(std::bit_ceil(static_cast<unsigned>(size / W))));
    const Problem<T> p{op.qkv.as<T>(),
                       op.positions.as<int32_t>(),
                       op.cache.as<T>(),
                       op.y.as<T>(),
                       is_long ? launch.scratch<float>(blocks * capacity) : nullptr,
                       static_cast<int>(op.heads),
                       static_cast<int>(size),
                       static_cast<int>(capacity),
                       lanes,
                       1 / std::sqrt(static_cast<float>(size))};
    const int64_t floats = kWarps * (lanes * W + 1) + (is_long ? 0 : capacity);
    launch.prefer_shared_memory(attend_kernel<T, W>);
    launch(attend_kernel<T, W>, {blocks, kThreads, 4 * floats, Start::kEarly}, p);
  });
  return true;
}

}  // namespace

Variants decode_attention_variants() {
  return {variant("packed", fill_packed), variant("per_head", per_head)};
}

}  // namespace kiln::cuda
