#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "core/numeric.h"

namespace kiln {

/// How rotary positions are stretched for a longer context than the model first had.
enum class RopeScaling : uint8_t { kNone, kLinear, kLlama3, kYarn, kLongRope, kProportional };
/// As config.json spells them.
inline constexpr std::array<std::string_view, 6> kRopeScalingNames{
    "default", "linear", "llama3", "yarn", "longrope", "proportional"};

struct RopeConfig {
  double theta = 10000;  ///< Pair i of a head turns by theta^(−2i / head size) for each position.
  RopeScaling scaling = RopeScaling::kNone;
  double factor = 1;  ///< Scaling slows a pair down by up to this much.
  int64_t original_context = 0;
  /// With llama3 and YaRN, a pair that turns less than `slow_turns` times within the original
  /// context is slowed down fully, and one that turns more than `fast_turns` times is not at all.
  double slow_turns = 1;
  double fast_turns = 1;
  bool truncate = true;         ///< YaRN rounds the ends of that range outwards to whole pairs.
  double attention_factor = 1;  ///< Multiplies the elements that turn.
  /// The share of each head, from its start, that turns. With `kProportional` the pairs span the
  /// whole head, and this share of them has a frequency other than 0.
  double fraction = 1;
  /// Slow each pair down further, unless there are none. Like weights, they are no part of a shape.
  std::vector<double> divisors{};

  /// How many elements of a head turn.
  [[nodiscard]] int64_t turned(int64_t head_size) const {
    if (scaling == RopeScaling::kProportional) return head_size;
    return static_cast<int64_t>(static_cast<double>(head_size) * fraction);
  }

  bool operator==(const RopeConfig&) const = default;
};

/// The angle by which each pair turns from one position to the next.
[[nodiscard]] std::vector<float> rope_frequencies(const RopeConfig& rope, int64_t head_size);

}  // namespace kiln
