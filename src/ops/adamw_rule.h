#pragma once

#include <cmath>

#include "ops/op.h"

namespace kiln {

/// AdamW's arithmetic for one step, shared by the back ends.
struct AdamWRule {
  AdamWSettings settings;
  float step_size = 0;     ///< lr / (1 − β1ᵗ)
  float v_correction = 0;  ///< 1 / (1 − β2ᵗ)
  float shrink = 0;        ///< lr · weight decay
  Random rounding;

  static AdamWRule at(const AdamWSettings& settings, const StepClock& clock) {
    const auto t = static_cast<double>(clock.step + 1);
    return {settings, static_cast<float>(clock.learning_rate / (1 - std::pow(settings.beta1, t))),
            static_cast<float>(1 / (1 - std::pow(settings.beta2, t))),
            clock.learning_rate * settings.weight_decay,
            Random(clock.seed, Purpose::kRounding, clock.step)};
  }

  /// `decay` is `shrink` for a parameter that decays, and otherwise 0.
  KILN_HOST_DEVICE void update(float gradient, float decay, float& m, float& v,
                               float& weight) const {
    m = settings.beta1 * m + (1 - settings.beta1) * gradient;
    v = settings.beta2 * v + (1 - settings.beta2) * gradient * gradient;
    weight -= step_size * m / (sqrtf(v * v_correction) + settings.epsilon) + decay * weight;
  }
};

}  // namespace kiln
