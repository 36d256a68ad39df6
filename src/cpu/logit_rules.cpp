#include "cpu/logit_rules.h"
#include <cmath>
#include "cpu/simd.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

bool adjust_logits(Call& call, const AdjustLogits& op) {
  if (call.dry()) return true;
  const int64_t cols = op.logits.cols();
  const int64_t vocab = op.tallies.cols();
  for_pieces(op.logits.rows(), 1, [&](int64_t row, int64_t) {
    float* logits = op.adjusted.as<float>() + row * cols;
    std::copy_n(op.logits.as<float>() + row * cols, cols, logits);
    const int64_t slot = op.slots.as<int32_t>()[row];
    if (slot < 0) return;
    const Penalties penalties = static_cast<const Penalties*>(op.penalties.data())[row];
    int32_t* tallies = op.tallies.as<int32_t>() + slot * vocab;
    const float* biases = op.biases.as<float>() + slot * vocab;
    const uint8_t* mask = op.masks.as<uint8_t>() + slot * op.masks.cols();
    if (const int32_t last = op.tokens.as<int32_t>()[row]; last < vocab)
      tallies[last] += Penalties::kGenerated;
    for (int64_t id = 0; id < vocab; ++id) {
      if (!std::isfinite(logits[id])) continue;
      const bool is_allowed = (mask[id / 8] >> id % 8) % 2 == 1;
      logits[id] =
          is_allowed ? penalties.applied(logits[id], tallies[id]) + biases[id] : kForbiddenLogit;
    }
  });
  return true;
}

bool score_tokens(Call& call, const ScoreTokens& op) {
  if (call.dry()) return true;
  const int64_t ring = op.ids.shape()[1];
  for_pieces(op.logits.rows(), 1, [&](int64_t row, int64_t) {
    const int64_t wanted = std::min<int64_t>(op.wanted.as<int32_t>()[row], op.vocab);
    if (wanted < 0) return;
    const int64_t place =
        (row * ring + (op.positions.as<int32_t>()[row] - 1) % ring) * op.ids.cols();
    const std::span ids(op.ids.as<int32_t>() + place, 1 + wanted);
    ids[0] = op.tokens.as<int32_t>()[row];
    score_row({op.logits.as<float>() + row * op.logits.cols(), static_cast<std::size_t>(op.vocab)},
              ids, op.logprobs.as<float>() + place);
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu,
                 {variant("cpu", adjust_logits), variant("cpu", score_tokens, {"vocab"})});
});

}  // namespace

void score_row(std::span<const float> logits, std::span<int32_t> ids, float* logprobs) {
  // The likeliest so far stay in order. Few later ids pass the last of them.
  const std::span likeliest = ids.subspan(1);
  for (int32_t id = 0; id < std::ssize(logits) && !likeliest.empty(); ++id) {
    int64_t place = std::min<int64_t>(id, std::ssize(likeliest));
    for (; place > 0 && logits[id] > logits[likeliest[place - 1]]; --place) {
      if (place < std::ssize(likeliest)) likeliest[place] = likeliest[place - 1];
    }
    if (place < std::ssize(likeliest)) likeliest[place] = id;
  }
  const auto [largest, sum] = sum_of_exps(logits.data(), std::ssize(logits));
  for (const int32_t id : ids)
    *logprobs++ = static_cast<float>(double{logits[id]} - largest - std::log(sum));
}

}  // namespace kiln::cpu
