#pragma once

#include <map>
#include "kiln/tensor.h"
#include "ops/routing.h"

namespace kiln {

/// What passes between the layers of one pass beside the residual stream. Recomputation keeps it.
struct SharedTensors {
  /// By the layer that lends its keys and values: its qkv after the norms and RoPE, and the fp32
  /// sum of the gradients that later layers have for those keys and values.
  std::map<int64_t, Tensor> qkv{}, dkv{};
  /// Each layer's own embedding of each token, (B, T, layers · size), and its gradient.
  Tensor layer_inputs{}, dlayer_inputs{};
  Balance balance{};  ///< Set if the routers are trained towards even use of the experts.
};

}  // namespace kiln
