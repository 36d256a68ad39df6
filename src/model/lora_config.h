#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <string_view>

namespace kiln {

/// How frozen matrices are kept on the device.
enum class Quantization : uint8_t { kNone, kNf4, kFp8 };

/// LoRA: a frozen matrix W acts as W + scale · B · A, where A and B are thin and train.
struct LoraConfig {
  int64_t rank = 0;  ///< 0 means no adapters.
  double alpha = 0;
  bool rank_stabilized = false;  ///< rsLoRA.
  float dropout = 0;             ///< Of an adapter's input.
  /// The matrices that have an adapter, one bit for each of `kLoraParts`.
  uint32_t targets = UINT32_MAX;
  bool trains_embeddings = false;  ///< The token embedding and the head train in full.
  Quantization quantization = Quantization::kNone;

  explicit operator bool() const { return rank > 0; }
  [[nodiscard]] double scale() const {
    return alpha / (rank_stabilized ? std::sqrt(rank) : static_cast<double>(rank));
  }
  bool operator==(const LoraConfig&) const = default;
};

inline constexpr std::array<std::string_view, 8> kLoraParts{"qkv",  "q",    "k",  "v",
                                                            "proj", "gate", "up", "down"};

/// The bit of `targets` for a part of a block.
[[nodiscard]] constexpr uint32_t lora_bit(std::string_view part) {
  return 1U << static_cast<uint32_t>(std::ranges::find(kLoraParts, part) - kLoraParts.begin());
}

}  // namespace kiln
