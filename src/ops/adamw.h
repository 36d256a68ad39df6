#pragma once

#include <cmath>

#include "core/random.h"
#include "ops/op.h"
#include "ops/step_clock.h"

namespace kiln {

struct AdamWSettings {
  float beta1 = 0.9F;
  float beta2 = 0.95F;
  float epsilon = 1e-8F;
  float weight_decay = 0.1F;
  float clip = 1;  ///< The largest gradient norm; 0 turns clipping off.

  [[nodiscard]] KILN_HOST_DEVICE float gradient_scale(float norm) const {
    return clip > 0 && norm > clip ? clip / norm : 1.0F;
  }
};

/// Parameters start on multiples of this many elements, so that one flag covers each such granule.
inline constexpr int64_t kParameterGranule = 128;

/// One AdamW step on the flat fp32 `master`, with `grad` clipped by its `norm`. Weight decay
/// applies to the granules flagged in `decays`. `rounded` (optional) gets the new weights, rounded
/// stochastically to bf16. If the norm is not finite, nothing changes.
///
/// Without `rounded`, the moments and `master` may all be bf16. They are then rounded likewise.
struct AdamW {
  static constexpr std::string_view kName = "adamw";
  Tensor grad, norm, decays, m, v, master, rounded;
  AdamWSettings settings{};
  const StepClock* clock = nullptr;
  float rate_factor = 1;  ///< It multiplies the clock's rate for the update, but not for the decay.
  /// These elements may be those from `first` on of so many. They are then rounded as in the whole.
  int64_t first = 0, whole = 0;

  auto fields() {
    return std::array{in("grad", grad),
                      in("norm", norm),
                      in("decays", decays),
                      out("m", m, true),
                      out("v", v, true),
                      out("master", master, true),
                      optional(out("rounded", rounded)),
                      setting("settings", true),
                      setting("clock", clock),
                      setting("rate_factor", rate_factor != 1),
                      setting("first", first),
                      setting("whole", whole)};
  }
  static double flops() { return 0; }
  /// Stochastic rounding may go to the farther neighbour.
  [[nodiscard]] int roundings(std::string_view output) const {
    return output == "rounded" || master.dtype() == DType::kBF16 ? 1 : 0;
  }
};

/// AdamW's arithmetic for one step, shared by the back ends.
struct AdamWRule {
  AdamWSettings settings;
  float step_size = 0;     ///< lr · rate_factor / (1 − β1ᵗ)
  float v_correction = 0;  ///< 1 / (1 − β2ᵗ)
  float shrink = 0;        ///< lr · weight decay
  Random rounding;

  static AdamWRule at(const AdamWSettings& settings, const StepClock& clock, float rate_factor) {
    const auto t = static_cast<double>(clock.step + 1);
    const float rate = clock.learning_rate * rate_factor;
    return {settings, static_cast<float>(rate / (1 - std::pow(settings.beta1, t))),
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
