#include <numeric>

#include "cpu/kernels.h"
#include "ops/screen_rule.h"

namespace kiln::cpu {

bool screen(Call& call, const OutlierCheck& op) {
  if (call.dry()) return true;
  const auto* losses = op.losses.as<float>();
  const double mean = std::accumulate(losses, losses + op.losses.size(), 0.0) /
                      static_cast<double>(op.losses.size());
  const OutlierRule rule = OutlierRule::of(op);
  rule.apply(static_cast<float>(mean), *op.norm.as<float>(), rule.windows);
  return true;
}

}  // namespace kiln::cpu
