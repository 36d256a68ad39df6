#pragma once

#include "model/layer_spec.h"
#include "model/layers/adapter.h"
#include "model/layers/matrix.h"

namespace kiln {

/// y = x · matrixᵀ + bias + the adapter's term.
struct Linear {
  Matrix matrix{};
  Param bias{};
  Adapter adapter{};
  /// The matrix is a frozen base, which may be quantised. Such a layer takes and gives tensors in
  /// the working precision, as an adapter needs them, and casts for its own matmul.
  bool is_base = false;
  StackedAdapters stacked{};  ///< For a pass that has `adapters`.
  bool skips_dx = false;      ///< It is a base, and nothing before it trains.

  [[nodiscard]] int64_t outputs() const { return matrix.shape()[0]; }
  /// FP8's state if the ops around the layer are to cast for it, and otherwise nothing.
  [[nodiscard]] Fp8State fused_fp8() const { return is_base ? Fp8State() : matrix.fp8; }
};

/// It leaves in `x` the form of it that `linear_backward` takes.
[[nodiscard]] Tensor linear(Ops& op, MatmulInput& x, const Linear& w);
/// Fills the gradients of the matrix and the adapter, and returns dx, unless it `skips_dx`.
///
/// The bias's gradient is the sum of dy over the rows. The op that makes dy can form that sum for
/// free, so backward passes are told the linear layer before them.
[[nodiscard]] Tensor linear_backward(Ops& op, const MatmulInput& dy, const MatmulInput& x,
                                     const Linear& w);
/// What a layer's matmul takes besides x or dy. Each part may be empty.
struct MatmulFactors {
  LowRankTerm term;
  Fp8Product product;
};
/// For the forward pass. The matrix must not be training in FP8.
[[nodiscard]] MatmulFactors output_factors(Ops& op, MatmulInput& x, const Linear& w);
/// The same for dx. It also starts the gradient of the adapter's B.
[[nodiscard]] MatmulFactors input_grad_factors(Ops& op, const Tensor& dy, const MatmulInput& x,
                                               const Linear& w);
/// Takes the gradient of a layer's output from an op that did nothing else with it. It fills the
/// layer's bias gradient, and casts it if the layer trains in FP8.
[[nodiscard]] MatmulInput output_grad(Ops& op, const Tensor& dy, const Linear& source);

/// Generation's one op for deferred norms, a layer, an activation, and DecodeMatmul's factors.
[[nodiscard]] Tensor decode_linear(Ops& op, const MatmulInput& x, const Linear& w,
                                   std::optional<Activation> activation, const Tensor& factors = {},
                                   int64_t first_factor = 0);
/// Runs x's deferred norms by themselves, so that `x.plain` is set.
void run_deferred_norms(Ops& op, MatmulInput& x);

/// The logits in fp32. GPT-2's lie near −100, where bf16 has steps of 0.5.
[[nodiscard]] Tensor head_logits(Ops& op, const MatmulInput& x, const Tensor& head);

}  // namespace kiln
