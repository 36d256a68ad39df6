#pragma once

#include <optional>

#include "ops/dropout.h"
#include "ops/executor.h"
#include "ops/fp8.h"
#include "ops/norm.h"
#include "ops/norm_add.h"

namespace kiln {

/// A parameter on the device. A frozen one has no gradient, and one that the model lacks no value.
struct Param {
  Tensor value{}, grad{};
};

/// FP8's state for some tensors: an Fp8Scale for each, and its largest magnitude in this step.
struct Fp8State {
  /// The tensors that a module may cast. The output is the norm's, or the following activation's.
  enum Site : uint8_t { kInput, kWeight, kOutput, kOutputGrad, kSites };

  Tensor scales{}, amax{};

  explicit operator bool() const { return static_cast<bool>(scales); }
  [[nodiscard]] Fp8State slice(int64_t first, int64_t count) const {
    return {scales.slice(first, count), amax.slice(first, count)};
  }
  /// A cast with this site's scale, and no memory yet.
  [[nodiscard]] Fp8Tensor cast_at(Site site) const;
};

/// What a matmul takes: a tensor in the working precision, in FP8, or in both.
struct MatmulInput {
  MatmulInput() = default;
  MatmulInput(Tensor tensor, Fp8Tensor in_fp8 = {})
      : plain(std::move(tensor)), cast(std::move(in_fp8)) {}
  explicit operator bool() const { return plain || cast; }

  Tensor plain;
  Fp8Tensor cast;
  Tensor low_rank;  ///< Its product with an adapter's A, which the backward pass can use again.
  // When decoding, the matmul runs the norms before it, which wait here until then.
  std::optional<NormAdd> deferred_add;
  std::optional<LayerNorm> deferred_norm;
};

/// What a pass over one micro-batch needs besides tensors.
struct Pass {
  bool training = false;    ///< Keep what the backward pass needs.
  bool generating = false;  ///< Each row has one new token, and the earlier ones are in the cache.
  bool decoding = false;    ///< It is generating with so few rows that the matmuls run the norms.
  bool one_per_sequence = false;  ///< No two rows of a paged batch belong to one sequence.
  bool accumulate = false;        ///< Add to the parameters' gradients.
  float dropout = 0;
  const StepClock* clock = nullptr;
  int64_t micro_batch = 0;
  bool calibrating = false;  ///< Run each op that casts twice, the first time to find its scale.
  std::optional<float> balance_weight{};  ///< In the place of the config's.
  /// If it is set, it gets TallyRoutes's load for each layer that has experts: (layers, 2, E).
  Tensor expert_load{};
  Tensor adapters{};  ///< The batch's, if it is generating.
};

/// Runs the ops of one pass, and allocates their outputs. The layers in this folder are functions
/// that take one of these.
class Ops {
 public:
  /// With a `trace`, ops are added to it instead of being run.
  Ops(Executor& executor, Pass pass, std::vector<Op>* trace = nullptr)
      : executor_(executor), pass_(std::move(pass)), trace_(trace) {}

  [[nodiscard]] Executor& executor() const { return executor_; }
  [[nodiscard]] const Pass& pass() const { return pass_; }
  void run(const Op& op);

  [[nodiscard]] Tensor allocate(const Shape& shape, DType dtype) const {
    return executor_.allocate(shape, dtype);
  }
  [[nodiscard]] Tensor like(const Tensor& x) const { return allocate(x.shape(), x.dtype()); }
  [[nodiscard]] Tensor like(const Tensor& x, int64_t cols) const {
    return allocate(x.shape().with(-1, cols), x.dtype());
  }
  /// A tensor with x's rows, in whichever form x is.
  [[nodiscard]] Tensor output_for(const MatmulInput& x, int64_t cols, DType dtype) const;

  /// Multiplies x in place, and returns it.
  Tensor scale(const Tensor& x, float factor);
  /// Drops elements of x in place, and returns it. `site` numbers the places in the model where
  /// dropout applies.
  Tensor dropout(const Tensor& x, int64_t site);
  [[nodiscard]] DropoutSite dropout_at(int64_t site) const {
    return dropout_at(site, pass_.dropout);
  }
  [[nodiscard]] DropoutSite dropout_at(int64_t site, float rate) const;

  // Casts to FP8. Gradients take E5M2 for its range, and the rest E4M3.
  [[nodiscard]] bool in_fp8(const Fp8State& state) const { return pass_.training && state; }
  /// Room for both layouts of an activation or its gradient.
  [[nodiscard]] Fp8Tensor allocate_cast(const Shape& shape, const Fp8State& state,
                                        Fp8State::Site site) const;
  /// Runs an op that fills `cast`.
  void run_casting(const Op& op, const Fp8Tensor& cast);
  Fp8Tensor cast_to_fp8(const Tensor& x, const Fp8State& state, Fp8State::Site site);

 private:
  Executor& executor_;
  Pass pass_;
  std::vector<Op>* trace_;
};

}  // namespace kiln
