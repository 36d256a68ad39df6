#pragma once

#include "kiln/tensor.h"

namespace kiln {

/// FP8's state for some tensors: a Scale for each, and its largest magnitude in this step.
struct Scales {
  Tensor scales, seen;

  explicit operator bool() const { return static_cast<bool>(scales); }
  [[nodiscard]] Scales slice(int64_t first, int64_t count) const {
    return {scales.slice(first, count), seen.slice(first, count)};
  }
};

/// The parameters of a linear layer or a LayerNorm, or their gradients.
struct Affine {
  /// The tensors that a layer may cast. The output is the LayerNorm's, or the GELU's that follows.
  enum Site : uint8_t { kInput, kWeight, kOutput, kOutputGrad, kSites };

  Tensor weight, bias;
  Scales fp8{};  ///< By Site. Only a layer that trains in FP8 has them.
};

struct Block {
  Affine ln1, qkv, proj, ln2, up, down;
};

}  // namespace kiln
