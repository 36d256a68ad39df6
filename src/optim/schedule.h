#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "core/numeric.h"

namespace kiln {

enum class Decay : uint8_t { kCosine, kLinear, kWsd, kConstant };

inline constexpr std::array<std::string_view, 4> kDecayNames{"cosine", "linear", "wsd", "constant"};
[[nodiscard]] std::optional<Decay> decay_named(std::string_view name);

/// A second warm-up, for a run that was extended after its rate had fallen. From step `start` on,
/// the rate takes `steps` steps to climb from `from` to the schedule's.
struct Rewarm {
  int64_t start = 0;
  int64_t steps = 0;
  double from = 0;
};

/// A linear warm-up to `peak`, then a decay towards peak · final_fraction.
struct Schedule {
  Decay decay = Decay::kCosine;
  double peak = 0;
  double final_fraction = 0.1;
  int64_t warmup = 0;
  int64_t steps = 0;
  Rewarm rewarm{};

  /// `step` counts from 0.
  [[nodiscard]] float rate(int64_t step) const;
};

}  // namespace kiln
