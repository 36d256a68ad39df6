#include "cuda/kernels/reduce.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/logit_rules.h"

namespace kiln::cuda {
namespace {

constexpr int kAdjustThreads = 256;
constexpr int kScoreThreads = 1024;
constexpr int kScoredAtOnce = 32;

struct Adjustments {
  const float *logits, *biases;
  const int32_t *tokens, *slots;
  const Penalties* penalties;
  const uint8_t* masks;
  int32_t* tallies;
  float* adjusted;
  int cols, vocab, mask_bytes;
  unsigned blocks_per_row;
};

/// A thread for each logit, which is also the only one to touch that id's tally.
__global__ void __launch_bounds__(kAdjustThreads) adjust_logits_kernel(Adjustments p) {
  await_previous_kernel();
  const int64_t row = blockIdx.x / p.blocks_per_row;
  const auto id = static_cast<int>(blockIdx.x % p.blocks_per_row * kAdjustThreads + threadIdx.x);
  if (id >= p.cols) return;
  float logit = p.logits[row * p.cols + id];
  const int64_t slot = p.slots[row];
  if (slot >= 0 && id < p.vocab) {
    const int64_t place = slot * p.vocab + id;
    int32_t tally = p.tallies[place];
    if (id == p.tokens[row]) p.tallies[place] = tally += Penalties::kGenerated;
    const bool is_allowed = (p.masks[slot * p.mask_bytes + id / 8] >> id % 8) % 2 == 1;
    const float changed = p.penalties[row].applied(logit, tally) + p.biases[place];
    if (isfinite(logit)) logit = is_allowed ? changed : kForbiddenLogit;
  }
  p.adjusted[row * p.cols + id] = logit;
}

bool adjust_logits(Launch& launch, const AdjustLogits& op) {
  const int64_t blocks_per_row = ceil_div(op.logits.cols(), kAdjustThreads);
  launch(adjust_logits_kernel,
         {op.logits.rows() * blocks_per_row, kAdjustThreads, 0, Start::kEarly},
         {op.logits.as<float>(), op.biases.as<float>(), op.tokens.as<int32_t>(),
          op.slots.as<int32_t>(), static_cast<const Penalties*>(op.penalties.data()),
          op.masks.as<uint8_t>(), op.tallies.as<int32_t>(), op.adjusted.as<float>(),
          static_cast<int>(op.logits.cols()), static_cast<int>(op.tallies.cols()),
          static_cast<int>(op.masks.cols()), static_cast<unsigned>(blocks_per_row)});
  return true;
}

struct Candidate {
  float logit = Max::kNeutral;
  int id = 0;

  [[nodiscard]] __device__ bool precedes(const Candidate& other) const {
    return logit > other.logit || (logit == other.logit && id < other.id);
  }
  /// Ids are below 2²⁴, so a float holds them exactly.
  [[nodiscard]] __device__ Candidate first_in_block() const {
    const float largest = block_reduce<Max>(logit);
    const float own = logit == largest ? static_cast<float>(-id) : Max::kNeutral;
    return {largest, -static_cast<int>(block_reduce<Max>(own))};
  }
};

struct Scores {
  const float* logits;
  const int32_t *tokens, *positions, *wanted;
  float* logprobs;
  int32_t* ids;
  int cols, vocab, ring, width;
};

/// Finds the likeliest of a thread's ids, and in the same pass their Σ e^(logit − own.logit).
__device__ float scan(const float* logits, int vocab, Candidate& own) {
  float sum = 0;
  for (auto first = static_cast<int>(threadIdx.x); first < vocab;
       first += kScoredAtOnce * kScoreThreads) {
    const float before = own.logit;
    float values[kScoredAtOnce];
#pragma unroll
    for (int i = 0; i < kScoredAtOnce; ++i) {
      const int id = first + i * kScoreThreads;
      values[i] = id < vocab ? logits[id] : -INFINITY;
      if (values[i] > own.logit) own = {values[i], id};
    }
    sum *= expf(before - own.logit);
#pragma unroll
    for (const float value : values) sum += expf(value - own.logit);
  }
  return sum;
}

/// A block for each row. Each thread holds the likeliest of its ids that has not been listed. When
/// that one is, all threads together find that thread's next.
__global__ void __launch_bounds__(kScoreThreads) score_tokens_kernel(Scores p) {
  await_previous_kernel();
  const int64_t row = blockIdx.x;
  const int wanted = min(p.wanted[row], p.vocab);
  if (wanted < 0) return;
  const float* logits = p.logits + row * p.cols;
  const auto thread = static_cast<int>(threadIdx.x);
  Candidate own;
  const float sum = scan(logits, p.vocab, own);
  const float largest = block_reduce<Max>(own.logit);
  const float log_sum = logf(block_reduce<Add>(sum * expf(own.logit - largest)));

  const int64_t place = (row * p.ring + (p.positions[row] - 1) % p.ring) * p.width;
  Candidate listed{logits[p.tokens[row]], p.tokens[row]};
  for (int i = 0; i <= wanted; ++i) {
    if (i > 0) listed = own.first_in_block();
    if (thread == 0) {
      p.ids[place + i] = listed.id;
      p.logprobs[place + i] = listed.logit - largest - log_sum;
    }
    if (i == 0 || i == wanted) continue;
    const int owner = listed.id % kScoreThreads;
    Candidate next;
    for (int id = owner + thread * kScoreThreads; id < p.vocab;
         id += kScoreThreads * kScoreThreads) {
      const Candidate other{logits[id], id};
      if (listed.precedes(other) && other.precedes(next)) next = other;
    }
    next = next.first_in_block();
    if (thread == owner) own = next;
  }
}

bool score_tokens(Launch& launch, const ScoreTokens& op) {
  launch(score_tokens_kernel, {op.logits.rows(), kScoreThreads, 0, Start::kEarly},
         {op.logits.as<float>(), op.tokens.as<int32_t>(), op.positions.as<int32_t>(),
          op.wanted.as<int32_t>(), op.logprobs.as<float>(), op.ids.as<int32_t>(),
          static_cast<int>(op.logits.cols()), static_cast<int>(op.vocab),
          static_cast<int>(op.ids.shape()[1]), static_cast<int>(op.ids.cols())});
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kGeneric,
                 {variant("plain", adjust_logits), variant("block", score_tokens, {"vocab"})});
});

}  // namespace
}  // namespace kiln::cuda
