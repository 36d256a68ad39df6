#pragma once

#include "ops/op.h"
#include "ops/quantization.h"

namespace kiln {

/// So many weights in a row of memory share a scale.
inline constexpr int64_t kQuantizationBlock = 64;

/// NF4's values, which are quantiles of the normal distribution (Dettmers and others, QLoRA).
inline constexpr std::array<float, 16> kNf4Levels{
    -1.0F,        -0.69619280F, -0.52507305F, -0.39491749F, -0.28444138F, -0.18477343F,
    -0.09105004F, 0.0F,         0.07958030F,  0.16093020F,  0.24611230F,  0.33791524F,
    0.44070983F,  0.56261700F,  0.72295684F,  1.0F};

inline constexpr std::array<float, 16> kInt4Levels{-8, -7, -6, -5, -4, -3, -2, -1,
                                                   0,  1,  2,  3,  4,  5,  6,  7};

/// For a format of four bits.
[[nodiscard]] constexpr const std::array<float, 16>& levels_of(Quantization format) {
  return format == Quantization::kNf4 ? kNf4Levels : kInt4Levels;
}

/// Each weight is the value of its code · the scale of its block. A byte of `codes` holds two codes
/// of four bits, the first in its high half, or else one of E4M3 or of int8. `scales` is in the
/// working precision.
struct QuantizedWeights {
  Tensor codes{}, scales{};
  Quantization format = Quantization::kNone;

  explicit operator bool() const { return static_cast<bool>(codes); }
  /// Both numbers count weights, in whole blocks.
  [[nodiscard]] QuantizedWeights slice(int64_t first, int64_t count) const {
    return {codes.slice(code_bytes(first, format), code_bytes(count, format)),
            scales.slice(first / kQuantizationBlock, count / kQuantizationBlock), format};
  }
  [[nodiscard]] int64_t size() const { return scales.size() * kQuantizationBlock; }
  auto fields() {
    return std::array{in("codes", codes), in("scales", scales), setting("format", format)};
  }
};

struct Dequantize {
  static constexpr std::string_view kName = "dequantize";
  QuantizedWeights weights;
  Tensor y;

  auto fields() { return std::array{nested(weights), out("y", y)}; }
  static double flops() { return 0; }
};

}  // namespace kiln
