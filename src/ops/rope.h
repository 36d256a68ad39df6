#pragma once

#include "ops/attention_shape.h"
#include "ops/op.h"

namespace kiln {

/// Rotary positions, in place. In each query and key head, elements i and i + head_size/2 are a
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

  auto fields() {
    return std::array{out("qkv", qkv, true),          optional(in("positions", positions)),
                      in("frequencies", frequencies), nested(shape),
                      setting("factor", factor != 1), setting("inverse", inverse)};
  }
  static double flops() { return 0; }
};

}  // namespace kiln
