#include <cmath>

#include <vector>
#include "cpu/simd.h"
#include "ops/cross_entropy.h"
#include "ops/softcap.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

void apply_softcap(float* logits, int64_t count, float cap) {
  for (int64_t i = 0; i < count; ++i) logits[i] = cap * std::tanh(logits[i] / cap);
}

bool softcap(Call& call, const Softcap& op) {
  if (call.dry()) return true;
  for_pieces(op.logits.size(), kPiece, [&](int64_t first, int64_t count) {
    apply_softcap(op.logits.as<float>() + first, count, op.cap);
  });
  return true;
}

bool cross_entropy(Call& call, const CrossEntropy& op) {
  if (call.dry()) return true;
  const int64_t cols = op.logits.cols();
  for_pieces(op.logits.rows(), 1, [&](int64_t row, int64_t) {
    float* logits = op.logits.as<float>() + row * cols;
    const int32_t target = op.targets.as<int32_t>()[row];
    const bool scored = target != kNoTarget;
    std::vector<float> capped;
    if (op.cap > 0 && scored) {
      capped.assign(logits, logits + op.vocab);
      apply_softcap(capped.data(), op.vocab, op.cap);
    }
    float* used = capped.empty() ? logits : capped.data();
    const auto [largest, sum] = scored ? sum_of_exps(used, op.vocab) : ExpSum{};
    op.losses.as<float>()[row] =
        scored ? static_cast<float>(largest - used[target] + std::log(sum)) : 0;
    if (!op.loss_weights) return;
    const float weight = op.loss_weights.as<float>()[row];
    if (scored) {
      std::ranges::copy(capped, logits);
      exp_in_place(logits, op.vocab, largest, static_cast<float>(weight / sum));
      logits[target] -= weight;
      for (int64_t i = 0; i < std::ssize(capped); ++i)
        logits[i] *= (1 - capped[i] / op.cap) * (1 + capped[i] / op.cap);
    }
    std::fill(logits + (scored ? op.vocab : 0), logits + cols, 0.0F);
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", cross_entropy, {"loss_weights", "vocab", "cap"}),
                              variant("cpu", softcap, {"cap"})});
});

}  // namespace
}  // namespace kiln::cpu
