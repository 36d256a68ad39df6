#pragma once

// IEEE half precision, which kiln meets only in files.

#include <cmath>

#include "core/numeric.h"

namespace kiln {

inline constexpr float kLargestFp16 = 65504;

inline float from_fp16(uint16_t bits) {
  // Moved into an fp32's fields, the value is too small by the difference of the exponents' biases.
  const uint32_t magnitude = (bits & 0x7fffU) << 13U;
  const bool finite = (bits & 0x7c00U) != 0x7c00U;
  const float value =
      finite ? same_bits<float>(magnitude) * 0x1p112F : same_bits<float>(magnitude | 0x7f800000U);
  return (bits & 0x8000U) != 0 ? -value : value;
}

/// Rounds to nearest, and ties to even. The magnitude must not exceed `kLargestFp16`.
inline uint16_t to_fp16(float value) {
  const uint32_t sign = (same_bits<uint32_t>(value) >> 16U) & 0x8000U;
  const float magnitude = std::abs(value);
  // Below the smallest normal value, the bits count multiples of 2⁻²⁴.
  if (magnitude < 0x1p-14F) return sign | static_cast<uint32_t>(std::lrint(magnitude * 0x1p24F));
  const auto bits = same_bits<uint32_t>(magnitude * 0x1p-112F);
  return sign | ((bits + 0xfffU + ((bits >> 13U) & 1U)) >> 13U);
}

}  // namespace kiln
