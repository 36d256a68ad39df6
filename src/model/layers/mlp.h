#pragma once

#include "model/layers/linear.h"

namespace kiln {

/// down(activation(up(x))). For SwiGLU and GeGLU, `up` gives the gates and then the values.
struct Mlp {
  Linear up{}, down{};
  Activation activation = Activation::kGelu;
};

/// The hidden layer, before and after the activation.
struct SavedMlp {
  Tensor pre;
  MatmulInput hidden;
};

/// Runs `up` and the activation, which is all that the backward pass needs.
[[nodiscard]] SavedMlp mlp_hidden(Ops& op, const Mlp& w, MatmulInput& x);
[[nodiscard]] Tensor mlp(Ops& op, const Mlp& w, MatmulInput& x, SavedMlp& saved);

/// Turns `d` from the gradient of the output into that of x, and frees `saved` on the way. The
/// caller has filled the bias gradient of `down`.
void mlp_backward(Ops& op, const Mlp& w, MatmulInput& d, const MatmulInput& x, SavedMlp& saved);

}  // namespace kiln
