#pragma once

#include "ops/attention_shape.h"
#include "ops/op.h"

namespace kiln {

/// y is qkv with RMSNorm applied to each query head and each key head. The values are copied. The
/// two weights (head_size) and rstd (N, heads + kv_heads) are fp32.
struct QkNorm {
  static constexpr std::string_view kName = "qk_norm";
  Tensor qkv{}, q_weight{}, k_weight{}, y{}, rstd{};
  AttentionShape shape{};
  float epsilon = 0;

  auto fields() {
    return std::array{in("qkv", qkv),
                      in("q_weight", q_weight),
                      in("k_weight", k_weight),
                      out("y", y),
                      out("rstd", rstd),
                      nested(shape),
                      setting("epsilon", epsilon)};
  }
  static double flops() { return 0; }
};

/// The gradients of QkNorm's three inputs.
struct QkNormBackward {
  static constexpr std::string_view kName = "qk_norm_backward";
  Tensor dy{}, qkv{}, rstd{}, q_weight{}, k_weight{}, dqkv{}, dq_weight{}, dk_weight{};
  AttentionShape shape{};
  bool accumulate = false;

  auto fields() {
    return std::array{in("dy", dy),
                      in("qkv", qkv),
                      in("rstd", rstd),
                      in("q_weight", q_weight),
                      in("k_weight", k_weight),
                      out("dqkv", dqkv),
                      out("dq_weight", dq_weight, accumulate),
                      out("dk_weight", dk_weight, accumulate),
                      nested(shape),
                      setting("accumulate", accumulate)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
