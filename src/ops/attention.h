#pragma once

#include "ops/attention_shape.h"
#include "ops/dropout.h"
#include "ops/fp8.h"

namespace kiln {

/// Causal attention. y is (B, T, query width). lse (B, heads, T), in fp32, is the log of each
/// softmax's denominator, which only training needs. The dropout mask is indexed as
/// (B, heads, T, T).
///
/// `sequence_starts` (B, T) is for rows that hold several sequences. It gives each token the place
/// in its row where its sequence begins, and a query sees no key before that.
struct Attention {
  static constexpr std::string_view kName = "attention";
  Tensor qkv{}, sequence_starts{}, y{}, lse{};
  AttentionShape shape{};
  DropoutSite dropout{};

  auto fields() {
    return std::array{in("qkv", qkv), optional(in("sequence_starts", sequence_starts)),
                      out("y", y),    out("lse", lse),
                      nested(shape),  setting("dropout", dropout)};
  }
  /// There are two matmuls, and the causal mask halves each.
  [[nodiscard]] double flops() const { return matmul_flops(y.size(), y.shape()[1]); }
  /// The probabilities are rounded before they meet the values.
  static int roundings(std::string_view output) { return output == "y" ? 1 : 0; }
};

/// dqkv from dy, and dbias = Σ_rows dqkv.
struct AttentionBackward {
  static constexpr std::string_view kName = "attention_backward";
  Tensor dy{}, qkv{}, sequence_starts{}, y{}, lse{}, dqkv{}, dbias{};
  AttentionShape shape{};
  DropoutSite dropout{};
  bool accumulate = false;

  auto fields() {
    return std::array{in("dy", dy),
                      in("qkv", qkv),
                      optional(in("sequence_starts", sequence_starts)),
                      in("y", y),
                      in("lse", lse),
                      out("dqkv", dqkv),
                      out("dbias", dbias, accumulate),
                      nested(shape),
                      setting("dropout", dropout),
                      setting("accumulate", accumulate)};
  }
  /// There are five matmuls, and the causal mask halves each.
  [[nodiscard]] double flops() const { return 2.5 * matmul_flops(y.size(), y.shape()[1]); }
  /// The probabilities are rounded, and then the scores' gradients. A key that serves several query
  /// heads may have each one's share of its gradient rounded too.
  [[nodiscard]] int roundings(std::string_view output) const {
    return (output == "dqkv" ? 2 : 3) + (shape.group() > 1 ? 1 : 0);
  }
};

/// The cast takes the place of dqkv.
struct Fp8AttentionBackward {
  static constexpr std::string_view kName = "fp8_attention_backward";
  AttentionBackward plain;
  Fp8Tensor cast;

  auto fields() { return std::array{nested(plain), nested(cast)}; }
  [[nodiscard]] double flops() const { return plain.flops(); }
  [[nodiscard]] int roundings(std::string_view output) const { return plain.roundings(output); }
};

}  // namespace kiln
