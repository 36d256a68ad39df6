#pragma once

// Each op is declared once, here, as its arguments and its contract. Activations are (B, T, ·) in
// the working precision, and N = B·T. Sums are formed in fp32. An operand marked optional may be an
// empty tensor. A parameter's gradient is fp32 or in the working precision; `accumulate` adds to it
// instead of overwriting it, so gradients never need zeroing.

#include <string_view>
#include <variant>
#include <vector>

#include "core/random.h"
#include "kiln/tensor.h"

namespace kiln {

enum class Access : uint8_t { kRead, kWrite, kUpdate };

/// Lets the lab and the tests treat all ops alike.
struct Operand {
  std::string_view name;
  Tensor* tensor;
  Access access;
};
using Operands = std::vector<Operand>;

inline Operand in(std::string_view name, Tensor& tensor) { return {name, &tensor, Access::kRead}; }
inline Operand out(std::string_view name, Tensor& tensor, bool also_read = false) {
  return {name, &tensor, also_read ? Access::kUpdate : Access::kWrite};
}

/// What changes from step to step. Ops point to it, and a replayed graph reads it afresh.
struct StepClock {
  uint64_t seed = 0;
  int64_t step = 0;  ///< From 0.
  float learning_rate = 0;
};

/// One step's dropout mask at one site.
struct Mask {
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
  [[nodiscard]] Mask mask() const;
};

/// y[b,t] = wte[tokens[b,t]] + wpe[positions[b] + t]. Without `positions`, rows start at 0.
struct Encoder {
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
struct EncoderBackward {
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
struct AddNorm {
  static constexpr std::string_view kName = "layernorm";
  Tensor x, branch, weight, bias, sum, y, mean, rstd;
  Operands operands() {
    return {in("x", x),      in("branch", branch), in("weight", weight), in("bias", bias),
            out("sum", sum), out("y", y),          out("mean", mean),    out("rstd", rstd)};
  }
};

/// dx = dskip (optional) + LayerNorm's gradient at its input x. dx_sum (optional) is Σ_rows dx,
/// which is the bias gradient of the linear layer whose output was added to x.
struct AddNormBackward {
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
struct Linear {
  static constexpr std::string_view kName = "matmul";
  Tensor x, weight, bias, y;
  Operands operands() { return {in("x", x), in("weight", weight), in("bias", bias), out("y", y)}; }
};

/// dx = dy · weight
struct LinearInputGrad {
  static constexpr std::string_view kName = "matmul_dinput";
  Tensor dy, weight, dx;
  Operands operands() { return {in("dy", dy), in("weight", weight), out("dx", dx)}; }
};

/// dweight = dyᵀ · x
struct LinearWeightGrad {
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
struct LinearGelu {
  static constexpr std::string_view kName = "matmul_gelu";
  Tensor x, weight, bias, pre, y;
  Operands operands() {
    return {in("x", x), in("weight", weight), in("bias", bias), out("pre", pre), out("y", y)};
  }
};

/// Back through a linear layer and the GELU before it: dpre = (dy · weight) · gelu′(pre), and
/// dbias = Σ_rows dpre.
struct LinearGeluBackward {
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
struct Classifier {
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

/// norm (one fp32) = √(Σ x²)
struct GlobalNorm {
  static constexpr std::string_view kName = "global_norm";
  Tensor x, norm;
  Operands operands() { return {in("x", x), out("norm", norm)}; }
};

struct AdamWSettings {
  float beta1 = 0.9F;
  float beta2 = 0.95F;
  float epsilon = 1e-8F;
  float weight_decay = 0.1F;
  float clip = 1;  ///< The largest gradient norm; 0 turns clipping off.
};

/// Parameters start on multiples of this many elements, so one flag can speak for such a granule.
inline constexpr int64_t kParameterGranule = 128;

/// One AdamW step on the flat fp32 `master`, with `grad` clipped by its `norm`. Weight decay
/// applies to the granules flagged in `decays`. `rounded` (optional) gets the new weights, rounded
/// stochastically to bf16. If the norm is not finite, nothing changes.
struct AdamW {
  static constexpr std::string_view kName = "adamw";
  Tensor grad, norm, decays, m, v, master, rounded;
  AdamWSettings settings{};
  const StepClock* clock = nullptr;
  Operands operands() {
    return {in("grad", grad),       in("norm", norm),  in("decays", decays),
            out("m", m, true),      out("v", v, true), out("master", master, true),
            out("rounded", rounded)};
  }
};

/// The steps that a z-score is taken over.
inline constexpr int64_t kScreenWindow = 128;

/// The largest z-scores that a step may have and still be applied. 0 means no limit.
struct OutlierLimits {
  float loss = 0;
  float norm = 0;
};

/// Decides whether a step is applied. The mean of `losses` and the `norm`, if both are finite,
/// enter the rings in `windows` (2, kScreenWindow) at `seen` (one int32), which then grows by 1.
/// `z` gets their z-scores within the rings, or NaN unless these were full before. `admitted` (one
/// fp32) is the norm, or NaN for a step that is not finite or is over a limit.
struct Screen {
  static constexpr std::string_view kName = "screen";
  Tensor losses, norm, windows, seen, z, admitted;
  OutlierLimits limits{};
  Operands operands() {
    return {in("losses", losses),    in("norm", norm), out("windows", windows, true),
            out("seen", seen, true), out("z", z),      out("admitted", admitted)};
  }
};

// The rest decode one token for each of R rows. `positions` (R) says where each row's token stands,
// and a layer's `cache` (R, capacity, 2C) holds the keys and then the values of the tokens before.

/// y = h · weightᵀ + bias (optional), through GELU if `gelu`. With no `norm_weight`, h is x.
/// Otherwise it is AddNorm's y, and `branch` and `sum` are AddNorm's too. With no bias, y may be
/// fp32. The parameters are read while earlier ops still run, so none of those may write them.
struct DecodeLinear {
  static constexpr std::string_view kName = "decode_matmul";
  Tensor x, branch, norm_weight, norm_bias, weight, bias, sum, y;
  bool gelu = false;
  Operands operands() {
    return {in("x", x),
            in("branch", branch),
            in("norm_weight", norm_weight),
            in("norm_bias", norm_bias),
            in("weight", weight),
            in("bias", bias),
            out("sum", sum),
            out("y", y)};
  }
};

/// Copies the keys and values of qkv (R, T, 3C) to the cache's first T places. A qkv of one row
/// serves all of the cache's.
struct FillCache {
  static constexpr std::string_view kName = "fill_cache";
  Tensor qkv, cache;
  Operands operands() { return {in("qkv", qkv), out("cache", cache, true)}; }
};

/// Adds the key and value of qkv (R, 1, 3C) to the cache, and attends to all up to there. The
/// positions and the cache are read early, like DecodeLinear's parameters.
struct DecodeAttention {
  static constexpr std::string_view kName = "decode_attention";
  Tensor qkv, positions, cache, y;
  int64_t heads = 0;
  Operands operands() {
    return {in("qkv", qkv), in("positions", positions), out("cache", cache, true), out("y", y)};
  }
};

/// The filters apply in this order. A token that ties with the last one kept is kept too.
struct Sampling {
  float temperature = 1;  ///< 0 takes the first of the likeliest tokens.
  int64_t top_k = 0;      ///< Keeps this many tokens; 0 keeps all.
  float top_p = 1;        ///< Keeps the fewest of those that have this share of their probability.
};

/// Picks each row's next token from its first `vocab` fp32 logits: the first id whose cumulative
/// probability exceeds the draw. `draws` (fp32 in [0, 1)) and `history` are (R, N) rings, indexed
/// by position mod N. The token goes to `tokens` and `history`, and the position grows by 1.
struct Sample {
  static constexpr std::string_view kName = "sample";
  Tensor logits, draws, positions, tokens, history;
  int64_t vocab = 0;
  Sampling sampling{};
  Operands operands() {
    return {in("logits", logits), in("draws", draws), out("positions", positions, true),
            out("tokens", tokens), out("history", history, true)};
  }
};

using Op = std::variant<Encoder, SortTokens, EncoderBackward, AddNorm, AddNormBackward, Linear,
                        LinearInputGrad, LinearWeightGrad, BiasGrad, Gelu, GeluBackward, LinearGelu,
                        LinearGeluBackward, Attention, AttentionBackward, Classifier, HeadLoss,
                        Dropout, Convert, GlobalNorm, AdamW, Screen, DecodeLinear, FillCache,
                        DecodeAttention, Sample>;

[[nodiscard]] std::string_view name_of(const Op& op);
/// The operands that are not empty. They point into `op`.
[[nodiscard]] Operands operands_of(Op& op);
/// The op's name with its operands' dtypes and shapes, for messages.
[[nodiscard]] std::string describe(Op op);

}  // namespace kiln
