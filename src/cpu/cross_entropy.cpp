#include <cmath>

#include "cpu/simd.h"
#include "ops/cross_entropy.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

bool cross_entropy(Call& call, const CrossEntropy& op) {
  if (call.dry()) return true;
  const int64_t cols = op.logits.cols();
  for_pieces(op.logits.rows(), 1, [&](int64_t row, int64_t) {
    float* logits = op.logits.as<float>() + row * cols;
    const int32_t target = op.targets.as<int32_t>()[row];
    const bool scored = target != kNoTarget;
    const auto [largest, sum] = scored ? sum_of_exps(logits, op.vocab) : ExpSum{};
    op.losses.as<float>()[row] =
        scored ? static_cast<float>(largest - logits[target] + std::log(sum)) : 0;
    if (!op.loss_weights) return;
    const float weight = op.loss_weights.as<float>()[row];
    if (scored) {
      exp_in_place(logits, op.vocab, largest, static_cast<float>(weight / sum));
      logits[target] -= weight;
    }
    std::fill(logits + (scored ? op.vocab : 0), logits + cols, 0.0F);
  });
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", cross_entropy, {"loss_weights", "vocab"})});
});

}  // namespace
}  // namespace kiln::cpu
