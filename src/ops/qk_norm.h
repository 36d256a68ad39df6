#pragma once

#include "ops/op.h"
#include "ops/qkv_layout.h"

namespace kiln {

/// RoPE after a norm, as the op Rope defines it. It has a frequency for each pair that turns.
/// Both tensors are read while earlier ops still run, so none of those may write them.
struct Rotation {
  Tensor positions{}, frequencies{};
  float factor = 1;

  auto fields() {
    return std::array{optional(in("positions", positions)),
                      optional(in("frequencies", frequencies)), setting("factor", factor != 1)};
  }
};

/// y is qkv with RMSNorm and then `rope` applied to each query head and each key head. The values
/// are copied. The two weights (head_size) and rstd (N, normed heads) are fp32. qkv lies as
/// `layout` says, and y as `shape` does. Shared keys and values are copied from `shared`, which
/// lies like y.
///
/// With `spans_heads`, all query heads share one norm and all key heads another. The weights are
/// then as wide as those, rstd is (N, 2), and there is no `rope` or `layout`.
struct QkNorm {
  static constexpr std::string_view kName = "qk_norm";
  Tensor qkv{}, q_weight{}, k_weight{}, y{}, rstd{};
  AttentionShape shape{};
  float epsilon = 0;
  bool spans_heads = false;
  Rotation rope{};
  QkvLayout layout{};
  Tensor shared{};

  auto fields() {
    return std::array{in("qkv", qkv),
                      in("q_weight", q_weight),
                      in("k_weight", k_weight),
                      out("y", y),
                      out("rstd", rstd),
                      nested(shape),
                      setting("epsilon", epsilon),
                      setting("spans_heads", spans_heads),
                      nested(rope),
                      nested(layout),
                      optional(in("shared", shared))};
  }
  static double flops() { return 0; }
};

/// The gradients of QkNorm's qkv and weights. It leaves those of any gates as they are. In the
/// plain layout, with frozen weights for each head, dqkv may be dy.
struct QkNormBackward {
  static constexpr std::string_view kName = "qk_norm_backward";
  Tensor dy{}, qkv{}, rstd{}, q_weight{}, k_weight{}, dqkv{}, dq_weight{}, dk_weight{};
  AttentionShape shape{};
  bool accumulate = false;
  bool spans_heads = false;
  Rotation rope{};
  QkvLayout layout{};

  auto fields() {
    return std::array{in("dy", dy),
                      in("qkv", qkv),
                      in("rstd", rstd),
                      in("q_weight", q_weight),
                      in("k_weight", k_weight),
                      layout.gated ? patched("dqkv", dqkv) : out("dqkv", dqkv),
                      out("dq_weight", dq_weight, accumulate),
                      out("dk_weight", dk_weight, accumulate),
                      nested(shape),
                      setting("accumulate", accumulate),
                      setting("spans_heads", spans_heads),
                      nested(rope),
                      nested(layout)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
