#pragma once

#include "model/batch.h"
#include "model/layers/norm.h"

namespace kiln {

/// Gated DeltaNet, a token mixer whose memory of a sequence has a fixed size. See ops/delta_net.h.
struct DeltaNet {
  Linear in{}, out{};
  Param conv{}, a_log{}, dt_bias{};
  Norm norm{};
  DeltaShape shape{};

  explicit operator bool() const { return static_cast<bool>(norm); }
};

/// What DeltaNet's forward pass leaves for its backward pass.
struct SavedDeltaNet {
  Tensor projected;   ///< The output of `in`.
  Tensor qkv;         ///< After the convolution.
  Tensor mixed;       ///< After the delta rule.
  MatmulInput gated;  ///< The input of `out`.
};

/// With `states`, the batch's rows go on from their slots there.
[[nodiscard]] Tensor delta_net(Ops& op, const DeltaNet& w, MatmulInput& x, const Batch& batch,
                               const Tensor& states, SavedDeltaNet& saved);

/// Turns `d` from the gradient of the output into that of x.
void delta_net_backward(Ops& op, const DeltaNet& w, MatmulInput& d, const MatmulInput& x,
                        const Batch& batch, const SavedDeltaNet& saved);

}  // namespace kiln
