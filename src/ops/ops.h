#pragma once

#include "ops/executor.h"
#include "ops/parameters.h"

namespace kiln {

/// What a matmul takes: a tensor in the working precision, in FP8, or in both.
struct MatmulInput {
  MatmulInput() = default;
  MatmulInput(Tensor tensor, Fp8Tensor in_fp8 = {})
      : plain(std::move(tensor)), cast(std::move(in_fp8)) {}
  explicit operator bool() const { return plain || cast; }

  Tensor plain;
  Fp8Tensor cast;
};

/// The residual stream, with a branch that is yet to be added to it. Also their gradients.
struct Residual {
  Tensor skip;
  MatmulInput branch{};
};

struct Normed {
  Tensor x;  ///< The residual stream that was normalised.
  MatmulInput y;
  Tensor mean, rstd;
};
struct Activated {
  Tensor pre;
  MatmulInput y;
};
struct Attended {
  MatmulInput y;
  Tensor lse;
};

/// What a pass over one micro-batch needs besides tensors.
struct Pass {
  bool training = false;    ///< Keep what the backward pass needs.
  bool accumulate = false;  ///< Add to the parameters' gradients.
  float dropout = 0;
  const StepClock* clock = nullptr;
  int64_t micro_batch = 0;
  bool calibrating = false;  ///< Run each op that casts twice, the first time to find its scale.
};

/// The model's vocabulary. Each function allocates an op's outputs and runs it.
class Ops : public Executor {
 public:
  using Executor::Executor;

  void begin(const Pass& pass) { pass_ = pass; }
  [[nodiscard]] const Pass& pass() const { return pass_; }

  // `site` numbers the places in the model where dropout applies.
  Tensor encoder(const Tensor& tokens, const Tensor& wte, const Tensor& wpe,
                 const Tensor& positions = {});
  Normed add_norm(const Residual& r, const Affine& w);
  /// These two leave in `x` the form of it that their backward pass takes.
  Tensor linear(MatmulInput& x, const Affine& w);
  Activated linear_gelu(MatmulInput& x, const Affine& w);
  Attended attention(const Tensor& qkv, int64_t heads, int64_t site);
  /// In place.
  Tensor dropout(const Tensor& x, int64_t site);

  /// The output head's matrix, and how many of its rows are tokens rather than padding.
  struct Head {
    Tensor wte;
    int64_t vocab;
  };
  /// In fp32. GPT-2's logits lie near −100, where bf16 has steps of 0.5.
  Tensor logits(const Tensor& x, const Tensor& wte);
  void head_loss(const Tensor& x, const Head& head, const Tensor& targets, const Tensor& losses);
  /// Also the gradients of scale · Σ losses: fills `dwte` and returns dx.
  Tensor head_loss_backward(const Tensor& x, const Head& head, const Tensor& targets,
                            const Tensor& losses, float scale, const Tensor& dwte);

  /// Runs aside. The result is ready after `join`.
  Tensor sort_tokens(const Tensor& tokens, int64_t vocab);
  void encoder_backward(const Tensor& dy, const Tensor& tokens, const Tensor& sorted,
                        const Tensor& dwte, const Tensor& dwpe);

  /// The linear layer that made a residual branch, if there is one, and the dropout after it.
  struct Branch {
    Affine grad;
    int64_t site = 0;
  };
  /// `d.skip` is the residual stream's gradient and `d.branch` that of `saved.y`. Returns the
  /// gradients of the stream and of the branch that `add_norm` was given.
  Residual add_norm_backward(const Residual& d, const Normed& saved, const Affine& w,
                             const Affine& grad, const Branch& source);
  /// Fills the weight's gradient and returns dx. The op that made `dy` has taken the bias's.
  Tensor linear_backward(const MatmulInput& dy, const MatmulInput& x, const Affine& w,
                         const Affine& grad);
  /// The same for a layer that follows a GELU. Returns the gradient of `saved.pre`. `source` has
  /// the gradients of the layer that made that.
  MatmulInput gelu_linear_backward(const MatmulInput& dy, const Activated& saved, const Affine& w,
                                   const Affine& grad, const Affine& source);
  MatmulInput attention_backward(const Tensor& dy, const Tensor& qkv, const Attended& saved,
                                 const Affine& source, int64_t site);

 private:
  [[nodiscard]] Tensor like(const Tensor& x) const { return allocate(x.shape(), x.dtype()); }
  [[nodiscard]] Tensor like(const Tensor& x, int64_t cols) const {
    return allocate(x.shape().with(-1, cols), x.dtype());
  }
  [[nodiscard]] DropoutSite dropout_at(int64_t site) const;

  // FP8, in ops_fp8.cpp.
  [[nodiscard]] bool in_fp8(const Affine& w) const { return pass_.training && w.fp8; }
  /// Room for both layouts of an activation or its gradient.
  [[nodiscard]] Fp8Tensor allocate_cast(const Shape& shape, const Affine& w,
                                        Affine::Site site) const;
  /// Runs an op that fills `cast`.
  void run_casting(const Op& op, const Fp8Tensor& cast);
  Fp8Tensor quantize(const Tensor& x, const Affine& w, Affine::Site site);
  /// x · weightᵀ. Only the columns of x's cast stay in it.
  Fp8Product forward_product(MatmulInput& x, const Affine& w);
  /// Starts the weight's gradient aside, and returns dy · weight.
  Fp8Product backward_product(const Fp8Tensor& dy, const Fp8Tensor& x, const Affine& w,
                              const Affine& grad);

  Pass pass_;
};

/// How many rows of logits exist at a time.
[[nodiscard]] int64_t head_chunk_rows(int64_t rows, int64_t padded_vocab);

}  // namespace kiln
