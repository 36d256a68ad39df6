#include <numeric>

#include "ops/outlier_check.h"
#include "ops/variant.h"

namespace kiln::cpu {
namespace {

bool outlier_check(Call& call, const OutlierCheck& op) {
  if (call.dry()) return true;
  const auto* losses = op.losses.as<float>();
  const double loss =
      std::inner_product(losses, losses + op.losses.size(), op.loss_weights.as<float>(), 0.0);
  const OutlierRule rule = OutlierRule::of(op);
  rule.apply(static_cast<float>(loss), *op.norm.as<float>(), rule.windows);
  return true;
}

const Registration<Variant> kVariants([] {
  return in_tier(Tier::kCpu, {variant("cpu", outlier_check, {"limits"})});
});

}  // namespace
}  // namespace kiln::cpu
