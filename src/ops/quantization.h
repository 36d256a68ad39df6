#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace kiln {

/// How frozen matrices are kept on the device. dequantize.h describes each format.
enum class Quantization : uint8_t { kNone, kNf4, kFp8, kInt4, kInt8 };

[[nodiscard]] constexpr std::string_view to_string(Quantization format) {
  return std::array<std::string_view, 5>{"none", "nf4", "fp8", "int4", "int8"}.at(
      static_cast<std::size_t>(format));
}
[[nodiscard]] constexpr bool has_four_bits(Quantization format) {
  return format == Quantization::kNf4 || format == Quantization::kInt4;
}
[[nodiscard]] constexpr int64_t code_bytes(int64_t weights, Quantization format) {
  return has_four_bits(format) ? weights / 2 : weights;
}

}  // namespace kiln
