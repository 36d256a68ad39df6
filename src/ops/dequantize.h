#pragma once

#include "ops/fp8.h"

namespace kiln {

/// So many weights in a row of memory share a scale.
inline constexpr int64_t kQuantizationBlock = 64;

/// NF4's values, which are quantiles of the normal distribution (Dettmers and others, QLoRA).
inline constexpr std::array<float, 16> kNf4Levels{
    -1.0F,        -0.69619280F, -0.52507305F, -0.39491749F, -0.28444138F, -0.18477343F,
    -0.09105004F, 0.0F,         0.07958030F,  0.16093020F,  0.24611230F,  0.33791524F,
    0.44070983F,  0.56261700F,  0.72295684F,  1.0F};

/// y = the value of each code · the scale of its block. A byte of `codes` holds two of NF4, the
/// first in its high half, or else one of E4M3. `scales` has y's dtype.
struct Dequantize {
  static constexpr std::string_view kName = "dequantize";
  Tensor codes, scales, y;
  bool fp8 = false;

  auto fields() {
    return std::array{in("codes", codes), in("scales", scales), out("y", y), setting("fp8", fp8)};
  }
  static double flops() { return 0; }
};

/// The cast takes the place of y, which is a matrix of bf16 or fp32 as the scales are.
struct Fp8Dequantize {
  static constexpr std::string_view kName = "fp8_dequantize";
  Dequantize plain;
  Fp8Tensor cast;

  auto fields() { return std::array{nested(plain), nested(cast)}; }
  static double flops() { return 0; }
  static int roundings(std::string_view /*output*/) { return 1; }
  [[nodiscard]] Shape shape() const {
    return cast.rows ? cast.rows.shape() : Shape{cast.columns.cols(), cast.columns.rows()};
  }
};

}  // namespace kiln
