#include <numeric>

#include "cpu/kernels.h"
#include "ops/screen_rule.h"

namespace kiln::cpu {

bool screen(Call& call, const Screen& op) {
  if (call.dry()) return true;
  const auto* losses = op.losses.as<float>();
  const double mean = std::accumulate(losses, losses + op.losses.size(), 0.0) /
                      static_cast<double>(op.losses.size());
  const ScreenRule rule = ScreenRule::of(op);
  rule.apply(static_cast<float>(mean), *op.norm.as<float>(), rule.windows);
  return true;
}

}  // namespace kiln::cpu
