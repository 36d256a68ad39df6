#pragma once

#include <algorithm>
#include <cmath>

#include "core/random.h"
#include "ops/op.h"
#include "ops/step_clock.h"

namespace kiln {

/// One step's dropout mask at one site.
struct DropoutMask {
  Random random;
  uint32_t threshold = 0;  ///< An element is dropped if its 16 random bits are below this.
  float kept_scale = 1;

  [[nodiscard]] KILN_HOST_DEVICE float factor_of(uint16_t draw) const {
    return draw < threshold ? 0.0F : kept_scale;
  }
  [[nodiscard]] KILN_HOST_DEVICE float factor(int64_t index) const {
    return threshold == 0 ? 1.0F : factor_of(random.bits16(index));
  }
};

/// A place in the step where dropout applies. The default is no dropout.
struct DropoutSite {
  float rate = 0;
  const StepClock* clock = nullptr;
  uint64_t site = 0;

  explicit operator bool() const { return rate > 0; }

  [[nodiscard]] DropoutMask mask() const {
    if (!*this) return {};
    // The scale follows the rate as 16 bits can express it, so that the mean stays exact.
    constexpr float kLevels = 65536;
    const float threshold = std::min(std::round(rate * kLevels), kLevels - 1);
    return {Random(clock->seed, Purpose::kDropout, clock->step, site),
            static_cast<uint32_t>(threshold), kLevels / (kLevels - threshold)};
  }
};

/// y = x · mask. It is its own backward pass, and y may be x.
struct Dropout {
  static constexpr std::string_view kName = "dropout";
  Tensor x, y;
  DropoutSite dropout{};

  auto fields() { return std::array{in("x", x), out("y", y), setting("dropout", dropout)}; }
  static double flops() { return 0; }
};

}  // namespace kiln
