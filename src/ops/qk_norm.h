#pragma once

#include "ops/attention_shape.h"
#include "ops/op.h"

namespace kiln {

/// The stretches of a row of qkv that are normalised one by one: those of the queries, then the
/// keys'.
struct QkNormGroups {
  QkNormGroups(const AttentionShape& shape, bool spans_heads)
      : queries(spans_heads ? 1 : shape.heads),
        count(spans_heads ? 2 : shape.heads + shape.kv_heads),
        query_size(spans_heads ? shape.query_width() : shape.head_size),
        key_size(spans_heads ? shape.kv_width() : shape.head_size) {}

  [[nodiscard]] Span columns(int64_t group) const {
    return {group * query_size, group < queries ? query_size : key_size};
  }

  int64_t queries, count;
  int64_t query_size, key_size;
};

/// y is qkv with RMSNorm applied to each query head and each key head. The values are copied. The
/// two weights (head_size) and rstd (N, heads + kv_heads) are fp32.
///
/// With `spans_heads`, all query heads share one norm and all key heads another. The weights are
/// then as wide as those, and rstd is (N, 2).
struct QkNorm {
  static constexpr std::string_view kName = "qk_norm";
  Tensor qkv{}, q_weight{}, k_weight{}, y{}, rstd{};
  AttentionShape shape{};
  float epsilon = 0;
  bool spans_heads = false;

  auto fields() {
    return std::array{in("qkv", qkv),
                      in("q_weight", q_weight),
                      in("k_weight", k_weight),
                      out("y", y),
                      out("rstd", rstd),
                      nested(shape),
                      setting("epsilon", epsilon),
                      setting("spans_heads", spans_heads)};
  }
  static double flops() { return 0; }
};

/// The gradients of QkNorm's three inputs.
struct QkNormBackward {
  static constexpr std::string_view kName = "qk_norm_backward";
  Tensor dy{}, qkv{}, rstd{}, q_weight{}, k_weight{}, dqkv{}, dq_weight{}, dk_weight{};
  AttentionShape shape{};
  bool accumulate = false;
  bool spans_heads = false;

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
                      setting("accumulate", accumulate),
                      setting("spans_heads", spans_heads)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
