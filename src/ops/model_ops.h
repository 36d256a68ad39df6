#pragma once

// The ops of the forward and backward passes.

#include "core/random.h"
#include "ops/operand.h"

namespace kiln {

/// One step's dropout mask at one site.
struct DropoutMask {
  Random random;
  uint32_t threshold = 0;  ///< An element is dropped if its 16 random bits are below this.
  float kept_scale = 1;

  [[nodiscard]] KILN_HOST_DEVICE float factor_of(uint16_t draw) const {
    return draw < threshold ? 0.0F : kept_scale;
  }
  [[nodiscard]] KILN_HOST_DEVICE float factor(int64_t index) const {
    return threshold == 0 ? 1.0F : factor_of(random.bits16(index));
  }
};

/// A place in the step where dropout applies. The default is no dropout.
struct DropoutSite {
  float rate = 0;
  const StepClock* clock = nullptr;
  uint64_t site = 0;

  explicit operator bool() const { return rate > 0; }
  [[nodiscard]] DropoutMask mask() const;
};

/// y[b,t] = wte[tokens[b,t]] + wpe[positions[b] + t]. Without `positions`, rows start at 0.
struct Embedding {
  static constexpr std::string_view kName = "encoder";
  Tensor tokens, wte, wpe, y;
  Tensor positions{};
  Operands operands() {
    return {in("tokens", tokens), in("wte", wte), in("wpe", wpe), in("positions", positions),
            out("y", y)};
  }
};

/// sorted (2, N): the tokens in ascending order, then where each stood. Ties keep their order.
struct SortTokens {
  static constexpr std::string_view kName = "sort_tokens";
  Tensor tokens, sorted;
  int64_t vocab = 0;
  Operands operands() { return {in("tokens", tokens), out("sorted", sorted)}; }
};

/// dwte[tokens[b,t]] += dy[b,t], on top of the head's gradient. dwpe[t] = Σ_b dy[b,t], 0 from T on.
struct EmbeddingBackward {
  static constexpr std::string_view kName = "encoder_backward";
  Tensor tokens, sorted, dy, dwte, dwpe;
  bool accumulate = false;
  Operands operands() {
    return {in("tokens", tokens), in("sorted", sorted), in("dy", dy), out("dwte", dwte, true),
            out("dwpe", dwpe, accumulate)};
  }
};

/// sum = x + branch; y = (sum − mean) · rstd · weight + bias, from `sum` as it is stored.
/// `branch` and `sum` are optional together. `weight` and `bias` are fp32, and so are `mean` and
/// `rstd`, one for each row.
struct LayerNorm {
  static constexpr std::string_view kName = "layernorm";
  Tensor x, branch, weight, bias, sum, y, mean, rstd;
  Operands operands() {
    return {in("x", x),      in("branch", branch), in("weight", weight), in("bias", bias),
            out("sum", sum), out("y", y),          out("mean", mean),    out("rstd", rstd)};
  }
};

/// dx = dskip (optional) + LayerNorm's gradient at its input x. dx_sum (optional) is Σ_rows dx,
/// which is the bias gradient of the linear layer whose output was added to x.
struct LayerNormBackward {
  static constexpr std::string_view kName = "layernorm_backward";
  Tensor dy, dskip, x, mean, rstd, weight, dx, dweight, dbias, dx_sum;
  bool accumulate = false;
  Operands operands() {
    return {in("dy", dy),
            in("dskip", dskip),
            in("x", x),
            in("mean", mean),
            in("rstd", rstd),
            in("weight", weight),
            out("dx", dx),
            out("dweight", dweight, accumulate),
            out("dbias", dbias, accumulate),
            out("dx_sum", dx_sum, accumulate)};
  }
};

/// y = x · weightᵀ + bias (optional), with weight (outputs, inputs). With no bias, y may be fp32.
struct Matmul {
  static constexpr std::string_view kName = "matmul";
  Tensor x, weight, bias, y;
  Operands operands() { return {in("x", x), in("weight", weight), in("bias", bias), out("y", y)}; }
};

/// dx = dy · weight
struct MatmulInputGrad {
  static constexpr std::string_view kName = "matmul_dinput";
  Tensor dy, weight, dx;
  Operands operands() { return {in("dy", dy), in("weight", weight), out("dx", dx)}; }
};

/// dweight = dyᵀ · x
struct MatmulWeightGrad {
  static constexpr std::string_view kName = "matmul_dweight";
  Tensor dy, x, dweight;
  bool accumulate = false;
  Operands operands() { return {in("dy", dy), in("x", x), out("dweight", dweight, accumulate)}; }
};

/// dbias = Σ_rows dy
struct BiasGrad {
  static constexpr std::string_view kName = "bias_gradient";
  Tensor dy, dbias;
  bool accumulate = false;
  Operands operands() { return {in("dy", dy), out("dbias", dbias, accumulate)}; }
};

/// y = gelu(x), in the tanh form.
struct Gelu {
  static constexpr std::string_view kName = "gelu";
  Tensor x, y;
  Operands operands() { return {in("x", x), out("y", y)}; }
};

/// dx = dy · gelu′(x). dx may be dy.
struct GeluBackward {
  static constexpr std::string_view kName = "gelu_backward";
  Tensor dy, x, dx;
  Operands operands() { return {in("dy", dy), in("x", x), out("dx", dx)}; }
};

/// pre = x · weightᵀ + bias; y = gelu(pre)
struct MatmulGelu {
  static constexpr std::string_view kName = "matmul_gelu";
  Tensor x, weight, bias, pre, y;
  Operands operands() {
    return {in("x", x), in("weight", weight), in("bias", bias), out("pre", pre), out("y", y)};
  }
};

/// Back through a linear layer and the GELU before it: dpre = (dy · weight) · gelu′(pre), and
/// dbias = Σ_rows dpre.
struct MatmulGeluBackward {
  static constexpr std::string_view kName = "matmul_gelu_backward";
  Tensor dy, weight, pre, dpre, dbias;
  bool accumulate = false;
  Operands operands() {
    return {in("dy", dy), in("weight", weight), in("pre", pre), out("dpre", dpre),
            out("dbias", dbias, accumulate)};
  }
};

/// Causal attention. qkv is (B, T, 3C) and y is (B, T, C). lse (B, heads, T), fp32 and optional, is
/// the log of each softmax's denominator. The mask is indexed as (B, heads, T, T).
struct Attention {
  static constexpr std::string_view kName = "attention";
  Tensor qkv, y, lse;
  int64_t heads = 0;
  DropoutSite dropout{};
  Operands operands() { return {in("qkv", qkv), out("y", y), out("lse", lse)}; }
};

/// dqkv from dy, and dbias = Σ_rows dqkv.
struct AttentionBackward {
  static constexpr std::string_view kName = "attention_backward";
  Tensor dy, qkv, y, lse, dqkv, dbias;
  int64_t heads = 0;
  DropoutSite dropout{};
  bool accumulate = false;
  Operands operands() {
    return {in("dy", dy),   in("qkv", qkv),    in("y", y),
            in("lse", lse), out("dqkv", dqkv), out("dbias", dbias, accumulate)};
  }
};

/// A target that is not scored: its loss and its gradient are 0.
inline constexpr int32_t kNoTarget = -1;

/// losses (fp32) = cross-entropy of the first `vocab` logits of each row. If `scale` is not 0, the
/// logits are replaced by scale · (softmax − one-hot), and their padding by 0.
struct CrossEntropy {
  static constexpr std::string_view kName = "classifier";
  Tensor logits, targets, losses;
  int64_t vocab = 0;
  float scale = 0;
  Operands operands() {
    return {out("logits", logits, true), in("targets", targets), out("losses", losses)};
  }
};

/// The classifier on x · wteᵀ, with the gradients of scale · Σ losses. No logits are kept.
struct HeadLoss {
  static constexpr std::string_view kName = "head";
  Tensor x, wte, targets, losses, dx, dwte;
  int64_t vocab = 0;
  float scale = 0;
  bool accumulate = false;
  Operands operands() {
    return {in("x", x),
            in("wte", wte),
            in("targets", targets),
            out("losses", losses),
            out("dx", dx),
            out("dwte", dwte, accumulate)};
  }
};

/// y = x · mask. It is its own backward pass, and y may be x.
struct Dropout {
  static constexpr std::string_view kName = "dropout";
  Tensor x, y;
  DropoutSite dropout{};
  Operands operands() { return {in("x", x), out("y", y)}; }
};

/// y = x, rounded to nearest in y's dtype.
struct Convert {
  static constexpr std::string_view kName = "convert";
  Tensor x, y;
  Operands operands() { return {in("x", x), out("y", y)}; }
};

}  // namespace kiln
