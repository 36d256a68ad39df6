#pragma once

#include "ops/executor.h"

namespace kiln {

/// The parameters of a linear layer or a LayerNorm, or their gradients.
struct Affine {
  Tensor weight, bias;
};

/// The residual stream, with a branch that is yet to be added to it. Also their gradients.
struct Residual {
  Tensor skip;
  Tensor branch{};
};

struct Normed {
  Tensor x, y, mean, rstd;  ///< x is the residual stream that was normalised.
};
struct Activated {
  Tensor pre, y;
};
struct Attended {
  Tensor y, lse;
};

/// What a pass over one micro-batch needs besides tensors.
struct Pass {
  bool training = false;    ///< Keep what the backward pass needs.
  bool accumulate = false;  ///< Add to the parameters' gradients.
  float dropout = 0;
  const StepClock* clock = nullptr;
  int64_t micro_batch = 0;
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
  Tensor linear(const Tensor& x, const Affine& w);
  Activated linear_gelu(const Tensor& x, const Affine& w);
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
    Tensor dbias;
    int64_t site = 0;
  };
  /// `d.skip` is the residual stream's gradient and `d.branch` that of `saved.y`. Returns the
  /// gradients of the stream and of the branch that `add_norm` was given.
  Residual add_norm_backward(const Residual& d, const Normed& saved, const Affine& w,
                             const Affine& grad, const Branch& source);
  /// Fills `dweight` and returns dx. The op that made `dy` has taken its bias gradient.
  Tensor linear_backward(const Tensor& dy, const Tensor& x, const Tensor& weight,
                         const Tensor& dweight);
  /// The same for a layer that follows a GELU. Returns the gradient of `saved.pre`.
  Tensor gelu_linear_backward(const Tensor& dy, const Activated& saved, const Tensor& weight,
                              const Tensor& dweight, const Tensor& pre_dbias);
  Tensor attention_backward(const Tensor& dy, const Tensor& qkv, const Attended& saved,
                            const Tensor& qkv_dbias, int64_t site);

  // Decoding.
  struct Projected {
    Tensor x, y;  ///< x is the residual stream that was normalised.
  };
  enum class Output : uint8_t { kPlain, kGelu, kLogits };
  Projected decode_norm_linear(const Residual& r, const Affine& norm, const Affine& w,
                               Output output = Output::kPlain);
  Tensor decode_linear(const Tensor& x, const Affine& w);
  Tensor decode_attention(const Tensor& qkv, const Tensor& positions, const Tensor& cache,
                          int64_t heads);

 private:
  [[nodiscard]] Tensor like(const Tensor& x) const { return allocate(x.shape(), x.dtype()); }
  [[nodiscard]] Tensor like(const Tensor& x, int64_t cols) const {
    return allocate(x.shape().with(-1, cols), x.dtype());
  }
  [[nodiscard]] DropoutSite dropout_at(int64_t site) const;

  Pass pass_;
};

/// How many rows of logits exist at a time.
[[nodiscard]] int64_t head_chunk_rows(int64_t rows, int64_t padded_vocab);

}  // namespace kiln
