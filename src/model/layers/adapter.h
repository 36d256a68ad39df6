#pragma once

#include "model/layers/ops.h"
#include "ops/adapter.h"

namespace kiln {

/// LoRA on a linear layer, which adds scale · (x · Aᵀ) · Bᵀ to its output. Each adapted part of the
/// layer has its own A and B, and these are stacked.
struct Adapter {
  Param a{}, b{};
  BlockRows outputs{};  ///< The outputs of each adapted part.
  float scale = 1;
  float dropout = 0;
  int64_t dropout_site = 0;
  bool base_is_in_fp8 = false;

  explicit operator bool() const { return static_cast<bool>(a.value); }
};

/// The adapters that the rows of a batch choose from, for one linear layer.
struct StackedAdapters {
  Tensor a{};       ///< (width, inputs), with the A of one adapter after that of another.
  Tensor b{};       ///< (outputs, width), times each adapter's scale.
  Tensor owners{};  ///< (width), as KeepOwnColumns takes them.
};

/// The adapter's term in the layer's `outputs`, as two factors. It is empty if the adapter is. It
/// fills `cast` from x, if there is one.
[[nodiscard]] LowRankTerm adapter_term(Ops& op, MatmulInput& x, const Adapter& w, int64_t outputs,
                                       const Fp8Tensor& cast);
/// Starts the gradient of B, and returns the adapter's term in the gradient of the layer's input,
/// before any dropout. It fills `cast` from dy, if there is one.
[[nodiscard]] LowRankTerm adapter_term_backward(Ops& op, const Tensor& dy, const MatmulInput& x,
                                                const Adapter& w, const Fp8Tensor& cast);
/// Starts the gradient of A on the side stream. `term` is from `adapter_term_backward`.
void adapter_a_grad(Ops& op, const LowRankTerm& term, const Tensor& x, const Adapter& w);

}  // namespace kiln
