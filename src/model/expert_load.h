#pragma once

#include <string>
#include "model/batch.h"
#include "model/layers/router.h"

namespace kiln {

/// Of `Pass::expert_load`. It is empty for a model that has no experts.
[[nodiscard]] Shape expert_load_shape(const Config& config);

/// Counts a training pass's routes, layer by layer, if the pass has any use for that.
class RouteTally {
 public:
  RouteTally(Ops& op, const Config& config, const Batch& batch);

  /// Takes a layer's routes, which are empty if it has no experts.
  void add(const Routes& routes);
  /// For the backward pass, once all layers are added.
  [[nodiscard]] Balance balance() const { return balance_.weight > 0 ? balance_ : Balance(); }

 private:
  Ops& op_;
  Balance balance_;
  Tensor load_;
  int64_t added_ = 0;
};

/// How evenly a step used the experts, from its micro-batches' loads, (·, layers, 2, E):
/// - `balance_loss`, before its weight, as the mean over the micro-batches. Even use gives k.
/// - `expert_overload`: the busiest expert's picks over its layer's mean, by layer on average.
/// - `idle_experts`: the share of all layers' experts that no token picked.
[[nodiscard]] std::vector<std::pair<std::string, double>> expert_metrics(const Tensor& loads);

}  // namespace kiln
