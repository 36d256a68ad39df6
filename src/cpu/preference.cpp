#include "ops/preference.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

bool preference_weights(Call& call, const PreferenceWeights& op) {
  if (call.dry()) return true;
  const PairPlanes& planes = op.pairs;
  for (const auto& [tokens, chosen, rejected, reference] : planes.pairs_in(op.losses)) {
    const auto terms = op.loss.of(chosen, rejected, reference);
    const double share = planes.shares.as<float>()[tokens.first];
    for (int64_t i = tokens.first; i < tokens.end(); ++i) {
      const double side = planes.sides.as<float>()[i];
      const double slope = share * std::abs(side) * (side > 0 ? terms.dchosen : terms.drejected);
      op.weights.as<float>()[i] = op.base_weights.as<float>()[i] - static_cast<float>(slope);
    }
  }
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", preference_weights, {"kind", "beta", "margin"})});
});

}  // namespace
}  // namespace kiln::cpu
