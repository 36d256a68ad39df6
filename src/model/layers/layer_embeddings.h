// Gemma 4's per-layer embeddings: each layer gets a small embedding of each token for itself.
#pragma once

#include "model/layers/norm.h"
#include "ops/gate.h"

namespace kiln {

/// Makes all layers' inputs: p = (norm(projection(x) / √channels) + √size · table[token]) / √2, for
/// the token's ordinary embedding x. The norm takes each layer's part by itself.
struct LayerEmbeddings {
  /// kiln leaves out the division by √2. A norm ends the branch that takes p, so only that norm's
  /// epsilon has to grow, by this factor.
  static constexpr float kSquaredExcess = 2;

  Param table{};
  Linear projection{};
  Norm norm{};

  explicit operator bool() const { return static_cast<bool>(norm); }
  [[nodiscard]] bool trains() const {
    return table.grad || projection.matrix.weight.grad || norm.weight.grad;
  }
};

struct SavedLayerEmbeddings {
  MatmulInput x;
  Normed normed;
};

/// Returns (B, T, layers · size).
[[nodiscard]] Tensor embed_for_layers(Ops& op, const LayerEmbeddings& w, const Tensor& tokens,
                                      const Tensor& x, SavedLayerEmbeddings& saved);

/// Fills the parameters' gradients and adds to dx. It overwrites dy. `sorted` is from SortTokens.
void embed_for_layers_backward(Ops& op, const LayerEmbeddings& w, const Tensor& tokens,
                               const Tensor& sorted, const Tensor& dy, const Tensor& dx,
                               const SavedLayerEmbeddings& saved);

/// The branch that adds a layer's input p: proj(gelu(gate(x)) · p).
struct LayerInput {
  Linear gate{}, proj{};
  Columns columns{};  ///< This layer's, among all layers' inputs.

  explicit operator bool() const { return static_cast<bool>(columns); }
};

struct SavedLayerInput {
  Tensor gates;
  MatmulInput gated;  ///< The input of `proj`.
};

[[nodiscard]] Tensor layer_input(Ops& op, const LayerInput& w, MatmulInput& x, const Tensor& inputs,
                                 SavedLayerInput& saved);

/// Turns `d` from the gradient of the output into that of x, and fills the layer's part of
/// `dinputs`.
void layer_input_backward(Ops& op, const LayerInput& w, MatmulInput& d, const MatmulInput& x,
                          const Tensor& inputs, const Tensor& dinputs,
                          const SavedLayerInput& saved);

}  // namespace kiln
