#pragma once

#include <algorithm>
#include <cmath>

#include "core/numeric.h"
#include "kiln/tensor.h"

namespace kiln {

[[nodiscard]] inline bool is_fp8(DType dtype) {
  return dtype == DType::kE4M3 || dtype == DType::kE5M2;
}

/// One of the two 8-bit formats, on the host.
struct Fp8Format {
  int fraction_bits;
  int bias;
  float largest;

  [[nodiscard]] static constexpr Fp8Format of(DType dtype) {
    return dtype == DType::kE4M3 ? Fp8Format{3, 7, 448} : Fp8Format{2, 15, 57344};
  }

  /// To nearest, ties to even. Too large a value becomes the largest, and NaN stays NaN.
  [[nodiscard]] uint8_t encode(float value) const {
    if (std::isnan(value)) return 0x7f;
    const float magnitude = std::min(std::abs(value), largest);
    const int exponent = std::max((same_bits<int>(magnitude) >> 23) - 127, 1 - bias);
    // Adding a float whose last digit is one step rounds to whole steps. They include the leading
    // 1, so one that rounds up to 2 carries into the exponent.
    const int coarse = (exponent + 127 + 23 - fraction_bits) << 23;
    const int steps = same_bits<int>(magnitude + same_bits<float>(coarse)) - coarse;
    return static_cast<uint8_t>((std::signbit(value) ? 0x80 : 0) +
                                (exponent + bias - 1) * (1 << fraction_bits) + steps);
  }

  /// The codes beyond the largest value all give NaN.
  [[nodiscard]] float decode(uint8_t code) const {
    const int one = 1 << fraction_bits;
    const int field = code % 0x80 / one;
    const float magnitude = std::ldexp(static_cast<float>(code % one + (field > 0 ? one : 0)),
                                       std::max(field, 1) - bias - fraction_bits);
    if (magnitude > largest) return NAN;
    return code < 0x80 ? magnitude : -magnitude;
  }
};

}  // namespace kiln
