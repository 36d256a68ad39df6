#pragma once

#include "model/batch.h"
#include "model/weights.h"
#include "ops/dropout.h"
#include "ops/norm.h"
#include "ops/swiglu.h"

namespace kiln {

/// What a matmul takes: a tensor in the working precision, in FP8, or in both.
struct MatmulInput {
  MatmulInput() = default;
  MatmulInput(Tensor tensor, Fp8Tensor in_fp8 = {})
      : plain(std::move(tensor)), cast(std::move(in_fp8)) {}
  explicit operator bool() const { return plain || cast; }

  Tensor plain;
  Fp8Tensor cast;
  Tensor low_rank;  ///< Its product with an adapter's A, which the backward pass can use again.
  /// When decoding, the matmul runs the norm before it, which waits here until then.
  std::optional<LayerNorm> deferred_norm;
};

/// The residual stream, with a branch that is yet to be added to it. Also their gradients.
struct Residual {
  Tensor skip;
  MatmulInput branch{};
};

// What the forward ops return: the result y, and what their backward ops need besides.
struct Normed {
  Tensor x;  ///< The residual stream that was normalised.
  MatmulInput y;
  Tensor mean, rstd;
};
struct HeadsNormed {
  Tensor x, y, rstd;
};
struct Attended {
  MatmulInput y;
  Tensor lse;
};
struct Activated {
  Tensor pre;
  MatmulInput y;
};

/// What a pass over one micro-batch needs besides tensors.
struct Pass {
  bool training = false;  ///< Keep what the backward pass needs.
  bool decoding = false;  ///< Each row has one new token, and the earlier ones are in the cache.
  bool one_per_sequence = false;  ///< No two rows of a paged batch belong to one sequence.
  bool accumulate = false;        ///< Add to the parameters' gradients.
  float dropout = 0;
  const StepClock* clock = nullptr;
  int64_t micro_batch = 0;
  bool calibrating = false;  ///< Run each op that casts twice, the first time to find its scale.
};

/// The linear layer whose output was added to the residual stream, and the dropout site after it.
struct BranchSource {
  const Linear* linear = nullptr;  ///< Null if there is no such layer, or the caller deals with it.
  int64_t dropout_site = 0;
};

/// The model's vocabulary, for one pass. Each function allocates an op's outputs and runs it. They
/// know of FP8, of decoding, of adapters and of frozen parameters, so that the block need not.
///
/// A linear layer's bias gradient is the sum of its output's gradient over the rows. The op that
/// makes that gradient can form the sum for free, so backward ops are told the layer before them.
class Ops {
 public:
  /// With a `trace`, ops are added to it instead of being run.
  Ops(Executor& executor, const Pass& pass, std::vector<Op>* trace = nullptr)
      : executor_(executor), pass_(pass), trace_(trace) {}

  [[nodiscard]] Executor& executor() const { return executor_; }

  Tensor embedding(const Batch& batch, const Weights& w);
  Normed add_norm(const Residual& r, const Norm& w);
  /// These two leave in `x` the form of it that their backward pass takes.
  Tensor linear(MatmulInput& x, const Linear& w);
  Activated linear_activation(MatmulInput& x, const Linear& w, bool gated);
  /// It passes qkv on as it is if the block has no such step.
  HeadsNormed qk_norm(const Tensor& qkv, const Block& w);
  /// RoPE and then attention. A `cache` gets the keys and values. When decoding, it also gives
  /// those of earlier tokens.
  Attended attention(const Tensor& qkv, const Block& w, const Batch& batch, const Tensor& cache,
                     int64_t dropout_site);
  /// In place. `site` numbers the places in the model where dropout applies.
  Tensor dropout(const Tensor& x, int64_t site);
  /// In fp32. GPT-2's logits lie near −100, where bf16 has steps of 0.5.
  Tensor logits(const MatmulInput& x, const Tensor& head);

  /// `d.skip` is the residual stream's gradient and `d.branch` that of `saved.y`. Returns the
  /// gradients of the stream and of the branch that `add_norm` was given.
  Residual add_norm_backward(const Residual& d, const Normed& saved, const Norm& w,
                             const BranchSource& source);
  /// Fills the weight's gradient and returns dx.
  Tensor linear_backward(const MatmulInput& dy, const MatmulInput& x, const Linear& w);
  /// Back through `down` and the activation. Returns the gradient of the output of `up`.
  MatmulInput activation_linear_backward(const MatmulInput& dy, const Activated& saved,
                                         const Block& w);
  /// Back through attention, RoPE and QK-norm. Returns the gradient of the output of `qkv`.
  MatmulInput attention_backward(const Tensor& dy, const HeadsNormed& qkv, const Attended& saved,
                                 const Block& w, const Batch& batch, int64_t dropout_site);
  /// Takes the gradient of a layer's output from an op that did nothing else with it. It fills the
  /// layer's bias gradient, and casts it if the layer trains in FP8.
  MatmulInput output_grad(const Tensor& dy, const Linear& source);

 private:
  void run(const Op& op);
  [[nodiscard]] Tensor allocate(const Shape& shape, DType dtype) const {
    return executor_.allocate(shape, dtype);
  }
  [[nodiscard]] Tensor like(const Tensor& x) const { return allocate(x.shape(), x.dtype()); }
  [[nodiscard]] Tensor like(const Tensor& x, int64_t cols) const {
    return allocate(x.shape().with(-1, cols), x.dtype());
  }
  [[nodiscard]] Tensor output_for(const MatmulInput& x, int64_t cols, DType dtype) const;
  [[nodiscard]] DropoutSite dropout_at(int64_t site) const {
    return dropout_at(site, pass_.dropout);
  }
  [[nodiscard]] DropoutSite dropout_at(int64_t site, float rate) const;
  /// With no window if the rows are too short for it to matter, since more kernels take that.
  [[nodiscard]] static AttentionShape shape_for(const Tensor& qkv, AttentionShape shape);
  /// In place, if the block has rotary positions.
  void rope(const Tensor& qkv, const Block& w, const Batch& batch, bool inverse = false);
  enum class Then : uint8_t { kNothing, kGelu, kSwiglu };
  Tensor decode_linear(const MatmulInput& x, const Linear& w, DType dtype,
                       Then then = Then::kNothing);

  // The gated MLP, in ops_swiglu.cpp.
  Activated linear_swiglu(MatmulInput& x, const Linear& w);
  MatmulInput swiglu_linear_backward(const MatmulInput& dy, const Activated& saved, const Block& w);

  // A LoRA model's layers, in ops_lora.cpp.
  Tensor lora_linear(MatmulInput& x, const Linear& w);
  Tensor lora_linear_backward(const Tensor& dy, const MatmulInput& x, const Linear& w);
  /// The adapter's term in the layer's output, or nothing if the layer has no adapter.
  LowRankTerm adapter_term(MatmulInput& x, const Linear& w);
  /// Its term in the gradient of the layer's input, before any dropout.
  LowRankTerm adapter_term_backward(const Tensor& dy, const Linear& w);
  /// Starts the gradients of A and B on the side stream.
  void adapter_grads(const Tensor& dy, const LowRankTerm& term, const MatmulInput& x,
                     const Linear& w);
  /// The adapter's input after dropout. Both passes get the same.
  Tensor adapter_input(const Tensor& x, const Adapter& adapter);
  /// x · Aᵀ
  Tensor low_rank_of(const Tensor& input, const Adapter& adapter);
  /// scale · B, for all of the layer's outputs.
  Tensor scaled_b(const Linear& w);
  /// The frozen matrix in the working precision.
  Tensor base_weight(const Linear& w);

  // FP8, in ops_fp8.cpp.
  [[nodiscard]] bool in_fp8(const Fp8State& state) const { return pass_.training && state; }
  /// Room for both layouts of an activation or its gradient.
  [[nodiscard]] Fp8Tensor allocate_cast(const Shape& shape, const Fp8State& state,
                                        Fp8State::Site site) const;
  /// Runs an op that fills `cast`.
  void run_casting(const Op& op, const Fp8Tensor& cast);
  Fp8Tensor cast_to_fp8(const Tensor& x, const Fp8State& state, Fp8State::Site site);
  /// x · weightᵀ for a frozen weight, or x · weight if x is a gradient.
  Fp8Product frozen_product(const Tensor& x, const Linear& w, bool is_gradient);
  /// x · weightᵀ. Only the columns of x's cast stay in it.
  Fp8Product forward_product(MatmulInput& x, const Linear& w);
  /// Starts the weight's gradient on the side stream, and returns dy · weight.
  Fp8Product backward_product(const Fp8Tensor& dy, const Fp8Tensor& x, const Linear& w);

  Executor& executor_;
  Pass pass_;
  std::vector<Op>* trace_;
};

}  // namespace kiln
