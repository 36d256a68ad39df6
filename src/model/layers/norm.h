#pragma once

#include "model/layers/linear.h"

namespace kiln {

/// LayerNorm or RMSNorm. One with no weight is absent, and passes its input on.
struct Norm {
  Param weight{}, bias{};
  Fp8State fp8{};  ///< Set if the linear layer after it takes its input in FP8.
  float epsilon = 0;
  bool rms = false;

  explicit operator bool() const { return static_cast<bool>(weight.value); }
};

/// The residual stream, with a branch that is yet to be added to it. Also their gradients.
struct Residual {
  Tensor skip;
  MatmulInput branch{};
};

/// A norm's result y, and what its backward pass needs.
struct Normed {
  Tensor x;  ///< The sum that was normalised.
  MatmulInput y;
  Tensor mean, rstd;
};

/// The linear layer whose output was added to the residual stream, and the dropout site after it.
struct BranchSource {
  const Linear* linear = nullptr;  ///< Null if there is no such layer, or the caller deals with it.
  int64_t dropout_site = 0;
};

/// Adds the branch to the stream, and normalises the sum. When decoding, both wait for the matmul
/// that takes the result.
[[nodiscard]] Normed add_norm(Ops& op, const Residual& r, const Norm& w);
/// As `add_norm`, for a result that no matmul takes as it is, so `y.plain` is always set.
[[nodiscard]] Normed add_norm_now(Ops& op, const Residual& r, const Norm& w);

/// Makes (skip + norm(x)) · multiplier the stream, for an RMSNorm that ends a branch. `multiplier`
/// may be empty. When decoding, this waits for the next matmul too.
[[nodiscard]] Residual norm_add(Ops& op, const Tensor& x, const Tensor& skip, const Norm& w,
                                const Tensor& multiplier, Normed& saved);

/// `d.skip` is the residual stream's gradient and `d.branch` that of `saved.y`. Returns the
/// gradients of the stream and of the branch that `add_norm` was given.
[[nodiscard]] Residual add_norm_backward(Ops& op, const Residual& d, const Normed& saved,
                                         const Norm& w, const BranchSource& source);

}  // namespace kiln
