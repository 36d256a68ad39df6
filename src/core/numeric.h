#pragma once

#include <cstdint>
#include <cstring>
#include <numbers>

// Marks arithmetic that the CPU and the GPU must do alike.
#ifdef __CUDACC__
#define KILN_HOST_DEVICE __host__ __device__
#else
#define KILN_HOST_DEVICE
#endif

namespace kiln {

using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

KILN_HOST_DEVICE constexpr int64_t ceil_div(int64_t n, int64_t d) { return (n + d - 1) / d; }
KILN_HOST_DEVICE constexpr int64_t round_up(int64_t n, int64_t m) { return ceil_div(n, m) * m; }

struct Span {
  int64_t first = 0;
  int64_t count = 0;

  [[nodiscard]] constexpr int64_t end() const { return first + count; }
};

/// Part `index` of [0, count), cut as evenly as can be. The larger parts come first.
constexpr Span share_of(int64_t count, int64_t index, int64_t parts) {
  const int64_t extra = count % parts;
  return {index * (count / parts) + (index < extra ? index : extra),
          count / parts + (index < extra ? 1 : 0)};
}

template <class To, class From>
KILN_HOST_DEVICE inline To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
  return to;
}

/// bf16 is the upper half of an fp32.
KILN_HOST_DEVICE inline float from_bf16(uint16_t bits) {
  return same_bits<float>(uint32_t{bits} << 16U);
}

/// Rounds to nearest, ties to even. NaN stays NaN.
inline uint16_t to_bf16(float value) {
  const auto bits = same_bits<uint32_t>(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return 0x7fc0;
  return static_cast<uint16_t>((bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U);
}

/// Rounds away from zero with a probability equal to the dropped fraction, so the mean is exact.
KILN_HOST_DEVICE inline uint16_t to_bf16_stochastic(float value, uint16_t noise) {
  return static_cast<uint16_t>((same_bits<uint32_t>(value) + noise) >> 16U);
}

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

}  // namespace kiln
