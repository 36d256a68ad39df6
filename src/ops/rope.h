#pragma once

#include "ops/attention_shape.h"
#include "ops/op.h"

namespace kiln {

/// Rotary positions, in place. In each query and key head, elements i and i + `pairs()` are a
/// point in a plane, which turns by position · frequencies[i] and is multiplied by `factor`. That
/// product and its sine and cosine are formed in fp32. Without `positions` (B, T), the position is
/// t.
///
/// With `inverse` the points turn the other way, which is the backward pass.
struct Rope {
  static constexpr std::string_view kName = "rope";
  Tensor qkv{}, positions{}, frequencies{};
  AttentionShape shape{};
  float factor = 1;
  bool inverse = false;
  int64_t unturned = 0;  ///< So many elements at the end of each head stay as they are.

  [[nodiscard]] int64_t pairs() const { return (shape.head_size - unturned) / 2; }

  auto fields() {
    return std::array{out("qkv", qkv, true),          optional(in("positions", positions)),
                      in("frequencies", frequencies), nested(shape),
                      setting("factor", factor != 1), setting("inverse", inverse),
                      setting("unturned", unturned)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
