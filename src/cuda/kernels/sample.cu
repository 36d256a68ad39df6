// A block for each row. Both filters keep the logits from some floor up, so they find that floor by
// bisection and sort nothing.

#include <cfloat>

#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"
#include "ops/sample.h"

namespace kiln::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr float kLowest = Max::kNeutral;
constexpr float kUnderflow = -104;  // eˣ is 0 in fp32 below this.

struct Problem {
  const float *logits, *draws;
  int32_t *positions, *tokens, *history;
  int cols, vocab, ring;
  const RowSampling* settings;
};

/// Numbers the floats in their order.
__device__ int64_t rank_of(float value) {
  const int bits = __float_as_int(value);
  return bits < 0 ? -int64_t{bits & INT32_MAX} : bits;
}
__device__ float ranked(int64_t rank) {
  return rank < 0 ? -__int_as_float(static_cast<int>(-rank))
                  : __int_as_float(static_cast<int>(rank));
}

template <int W>
class Distribution {
 public:
  __device__ Distribution(const float* logits, int vocab, const RowSampling& sampling)
      : logits_(logits),
        vocab_(vocab),
        sampling_(sampling),
        factor_(fminf(kLog2E / sampling.temperature, FLT_MAX)) {
    int best = 0;
    float zero = 0;  // It turns to NaN at a logit that is not finite.
    for_each_logit([&](int id, float logit) {
      zero = fmaf(logit, 0, zero);
      best = logit > own_first_ ? id : best;
      own_second_ = logit > own_second_ ? fminf(logit, own_first_) : own_second_;
      own_first_ = fmaxf(own_first_, logit);
    });
    is_finite_ = __syncthreads_and(zero == 0 ? 1 : 0) != 0;
    largest_ = block_reduce<Max>(own_first_);
    // Ids are below 2²⁴, so a float holds them exactly.
    likeliest_ = -static_cast<int>(
        block_reduce<Max>(own_first_ == largest_ ? static_cast<float>(-best) : kLowest));
    floor_ = fmaxf(kLowest, largest_ + kUnderflow * sampling.temperature);
  }

  __device__ int pick(float draw) {
    if (!is_finite_) return kNotFiniteToken;
    if (sampling_.temperature == 0) return likeliest_;
    if (sampling_.top_k > 0 && sampling_.top_k < static_cast<float>(vocab_)) {
      raise_floor(sampling_.top_k, [](float) { return 1.0F; });
    }
    if (sampling_.top_p < 1) {
      const auto measure = [this](float logit) { return weight(logit); };
      raise_floor(sampling_.top_p * sum_from(floor_, measure), measure);
    }
    if (sampling_.min_p > 0)
      floor_ = fmaxf(floor_, largest_ + sampling_.temperature * logf(sampling_.min_p));
    return invert(draw);
  }

 private:
  template <class Body>
  __device__ void for_each_logit(const Body& body) const {
#pragma unroll 7
    for (int first = static_cast<int>(threadIdx.x) * W; first < vocab_; first += kThreads * W) {
      const auto pack = Pack<float, W>::load(logits_ + first);
#pragma unroll
      for (int j = 0; j < W; ++j) body(first + j, first + j < vocab_ ? pack[j] : -FLT_MAX);
    }
  }

  [[nodiscard]] __device__ float weight(float logit) const {
    return fast_exp2((logit - largest_) * factor_);
  }

  /// A lane's part of the kept weight of the ids in [first, last), where `first` starts a pack.
  template <int Width>
  [[nodiscard]] __device__ float kept_weight(int first, int last) const {
    float sum = 0;
#pragma unroll 8
    for (int id = first + lane_index() * Width; id < last; id += kWarp * Width) {
      const auto pack = Pack<float, Width>::load(logits_ + id);
#pragma unroll
      for (int j = 0; j < Width; ++j)
        sum += id + j < last && pack[j] >= floor_ ? weight(pack[j]) : 0;
    }
    return sum;
  }

  template <class Measure>
  __device__ float sum_from(float floor, const Measure& measure) const {
    // Near the top, few threads have more than one logit left, and the rest need not look again.
    float sum = own_first_ >= floor && own_second_ < floor ? measure(own_first_) : 0;
    if (own_second_ >= floor) {
      for_each_logit([&](int, float logit) { sum += logit >= floor ? measure(logit) : 0; });
    }
    return block_reduce<Add>(sum);
  }

  /// To the highest that still keeps `wanted` of the measure.
  template <class Measure>
  __device__ void raise_floor(float wanted, const Measure& measure) {
    int64_t low = rank_of(floor_);
    for (int64_t high = rank_of(largest_); low < high;) {
      // Halving by value, since most floats by count lie near 0.
      const int64_t middle = min(max(rank_of(ranked(low) / 2 + ranked(high) / 2), low + 1), high);
      if (sum_from(ranked(middle), measure) >= wanted) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    floor_ = ranked(low);
  }

  /// The first lane whose running sum of `value` exceeds `left`, with the sum before it taken from
  /// `left`. If rounding leaves none, the last lane that has any weight.
  __device__ static int crossing_lane(float value, float& left) {
    const auto lane = static_cast<int>(threadIdx.x % kWarp);
    float running = value;
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const float lower = __shfl_up_sync(kAllLanes, running, distance);
      running += lane >= distance ? lower : 0;
    }
    const unsigned weighty = __ballot_sync(kAllLanes, value > 0 ? 1 : 0);
    const unsigned past = __ballot_sync(kAllLanes, running > left ? 1 : 0) & weighty;
    const int found = past != 0 ? __ffs(static_cast<int>(past)) - 1
                                : kWarp - 1 - __clz(static_cast<int>(weighty | 1U));
    left -= __shfl_sync(kAllLanes, running - value, found);
    return found;
  }

  /// Narrows the range of ids 32-fold at a time. Each warp sums one part, and all pick the same.
  [[nodiscard]] __device__ int invert(float draw) const {
    __shared__ float of_part[kWarp];
    const auto lane = static_cast<int>(threadIdx.x % kWarp);
    float left = 0;
    int begin = 0;
    for (int end = vocab_; end - begin > 1;) {
      const int least_part = (end - begin + kWarp - 1) / kWarp;
      const bool is_packed = least_part > kWarp;
      const int part = is_packed ? (least_part + W - 1) / W * W : least_part;
      const int first = begin + static_cast<int>(threadIdx.x / kWarp) * part;
      const int last = min(first + part, end);
      const float sum =
          warp_reduce<Add>(is_packed ? kept_weight<W>(first, last) : kept_weight<1>(first, last));
      if (lane == 0) of_part[threadIdx.x / kWarp] = sum;
      __syncthreads();
      const float value = of_part[lane];
      __syncthreads();
      if (end - begin == vocab_) left = draw * warp_reduce<Add>(value);
      begin += crossing_lane(value, left) * part;
      end = min(begin + part, end);
    }
    return begin;
  }

  const float* logits_;
  int vocab_;
  RowSampling sampling_;
  float factor_;  ///< From a logit to its weight's logarithm in base 2.
  bool is_finite_ = true;
  float own_first_ = kLowest;  ///< This thread's two largest logits.
  float own_second_ = kLowest;
  float largest_ = 0;
  int likeliest_ = 0;
  float floor_ = kLowest;  ///< The least logit that the filters keep.
};

template <int W>
__global__ void __launch_bounds__(kThreads) sample_kernel(Problem p) {
  await_previous_kernel();
  const int64_t row = blockIdx.x;
  // All threads read these before the first barrier, and the writes come after the last.
  const int32_t position = p.positions[row];
  const int64_t place = row * p.ring + position % p.ring;
  const float draw = p.draws[place];
  const int token = Distribution<W>(p.logits + row * p.cols, p.vocab, p.settings[row]).pick(draw);
  if (threadIdx.x > 0) return;
  p.history[place] = token;
  p.tokens[row] = max(token, 0);
  p.positions[row] = position + 1;
}

bool by_bisection(Launch& launch, const Sample& op) {
  const Problem p{op.logits.as<float>(),
                  op.draws.as<float>(),
                  op.positions.as<int32_t>(),
                  op.tokens.as<int32_t>(),
                  op.history.as<int32_t>(),
                  static_cast<int>(op.logits.cols()),
                  static_cast<int>(op.vocab),
                  static_cast<int>(op.draws.cols()),
                  static_cast<const RowSampling*>(op.settings.data())};
  launch(rows_are_packed(op.logits) ? sample_kernel<4> : sample_kernel<1>,
         {op.logits.rows(), kThreads, 0, Start::kEarly}, p);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric, {variant("bisection", by_bisection, {"vocab"})});
});

}  // namespace
}  // namespace kiln::cuda
