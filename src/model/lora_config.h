#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <string_view>
#include "ops/quantization.h"

namespace kiln {

/// The tokens whose rows train in an embedding and a head that are otherwise frozen.
class TokenRows {
 public:
  /// Each costs a column as long as the vocabulary; see `Weights::Buffers::selector`.
  static constexpr int64_t kMost = 64;

  /// There must be fewer than `kMost`, and `id` must not be among them.
  constexpr void add(int32_t id) { ids_.at(count_++) = id; }
  [[nodiscard]] std::span<const int32_t> ids() const { return {ids_.data(), count_}; }
  [[nodiscard]] int64_t size() const { return static_cast<int64_t>(count_); }
  /// Matmuls are aligned if their sizes are multiples of 8.
  [[nodiscard]] int64_t padded_size() const { return (size() + 7) / 8 * 8; }
  explicit operator bool() const { return count_ > 0; }
  bool operator==(const TokenRows&) const = default;

 private:
  std::array<int32_t, kMost> ids_{};
  std::size_t count_ = 0;
};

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
  TokenRows token_rows{};  ///< Empty if `trains_embeddings` is set.

  explicit operator bool() const { return rank > 0; }
  [[nodiscard]] double scale() const {
    return alpha / (rank_stabilized ? std::sqrt(rank) : static_cast<double>(rank));
  }
  bool operator==(const LoraConfig&) const = default;
};

inline constexpr std::array<std::string_view, 17> kLoraParts{
    "qkv",       "q",          "k",          "v",          "proj",        "gate",
    "up",        "down",       "delta_qkv",  "delta_z",    "delta_b",     "delta_a",
    "delta_out", "input_gate", "input_proj", "experts_up", "experts_down"};

/// The bit of `targets` for a part of a block.
[[nodiscard]] constexpr uint32_t lora_bit(std::string_view part) {
  return 1U << static_cast<uint32_t>(std::ranges::find(kLoraParts, part) - kLoraParts.begin());
}

}  // namespace kiln
