#pragma once

// ggml's quantised blocks, as they lie in a file. Each holds `kValues` neighbours of a row.

#include <array>
#include <cstdint>
#include <span>

namespace kiln::gguf {

/// value = scale · code
struct Q8Block {
  static constexpr std::size_t kValues = 32;
  [[nodiscard]] static Q8Block of(std::span<const float> values);
  [[nodiscard]] float at(std::size_t i) const;

  uint16_t scale;
  std::array<int8_t, 32> codes;
};

/// value = scale · (code − 16)
struct Q5Block {
  static constexpr std::size_t kValues = 32;
  [[nodiscard]] static Q5Block of(std::span<const float> values);
  [[nodiscard]] float at(std::size_t i) const;

  uint16_t scale;
  std::array<uint8_t, 4> high_bits;
  std::array<uint8_t, 16> nibbles;
};

/// Each 32 values have a step and a depth of 6 bits: value = scale · step · code − depth_scale ·
/// depth
struct Q4KBlock {
  static constexpr std::size_t kValues = 256;
  [[nodiscard]] static Q4KBlock of(std::span<const float> values);
  [[nodiscard]] float at(std::size_t i) const;

  uint16_t scale, depth_scale;
  std::array<uint8_t, 12> steps_and_depths;
  std::array<uint8_t, 128> nibbles;
};

/// Each 16 values have a signed step: value = scale · step · (code − 32)
struct Q6KBlock {
  static constexpr std::size_t kValues = 256;
  [[nodiscard]] static Q6KBlock of(std::span<const float> values);
  [[nodiscard]] float at(std::size_t i) const;

  std::array<uint8_t, 128> nibbles;
  std::array<uint8_t, 64> high_bits;
  std::array<int8_t, 16> steps;
  uint16_t scale;
};

}  // namespace kiln::gguf
