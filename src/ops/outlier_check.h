#pragma once

#include <cmath>

#include "ops/op.h"

namespace kiln {

/// The steps that a z-score is taken over.
inline constexpr int64_t kOutlierWindow = 128;

/// The largest z-scores that a step may have and still be applied. 0 means no limit.
struct OutlierLimits {
  float loss = 0;
  float norm = 0;
};

/// Decides whether a step is applied. The step's loss is Σ loss_weights · losses. If it and the
/// `norm` are finite, they enter the ring buffers in `windows` (2, kOutlierWindow) at `count` (one
/// int32), which then grows by 1. `z` gets their z-scores within the rings, or NaN unless these
/// were full before. `checked_norm` (one fp32) is the norm, or NaN for a step that is not finite or
/// is over a limit.
struct OutlierCheck {
  static constexpr std::string_view kName = "screen";
  Tensor losses{}, loss_weights{}, norm{}, windows{}, count{}, z{}, checked_norm{};
  OutlierLimits limits{};

  auto fields() {
    return std::array{in("losses", losses),
                      in("loss_weights", loss_weights),
                      in("norm", norm),
                      patched("windows", windows),
                      out("count", count, true),
                      out("z", z),
                      out("checked_norm", checked_norm),
                      setting("limits", true)};
  }
  static double flops() { return 0; }
};

/// OutlierCheck's arithmetic, shared by the back ends.
struct OutlierRule {
  OutlierLimits limits;
  float *windows, *z, *checked_norm;
  int32_t* count;

  static OutlierRule of(const OutlierCheck& op) {
    return {op.limits, op.windows.as<float>(), op.z.as<float>(), op.checked_norm.as<float>(),
            op.count.as<int32_t>()};
  }

  /// `rings` is `windows`, or a copy of it that is quicker to read.
  KILN_HOST_DEVICE void apply(float loss, float norm, float* rings) const {
    z[0] = z[1] = *checked_norm = NAN;
    if (!std::isfinite(loss) || !std::isfinite(norm)) return;
    const int64_t before = *count;
    const int64_t place = before % kOutlierWindow;
    // Only the place in the ring and whether it is full matter, so the number need not overflow.
    *count = static_cast<int32_t>(before + 1 < 2 * kOutlierWindow ? before + 1 : kOutlierWindow);
    windows[place] = rings[place] = loss;
    windows[kOutlierWindow + place] = rings[kOutlierWindow + place] = norm;
    if (before >= kOutlierWindow) {
      const float loss_z = z[0] = z_score(rings, loss);
      const float norm_z = z[1] = z_score(rings + kOutlierWindow, norm);
      if (limits.loss > 0 && loss_z > limits.loss) return;
      if (limits.norm > 0 && norm_z > limits.norm) return;
    }
    *checked_norm = norm;
  }

 private:
  /// Sums are taken around the value itself, so that a level series loses no digits.
  KILN_HOST_DEVICE static float z_score(const float* ring, float value) {
    double sum = 0;
    double squares = 0;
    for (int i = 0; i < kOutlierWindow; ++i) {
      const double offset = double{ring[i]} - value;
      sum += offset;
      squares += offset * offset;
    }
    const double spread = kOutlierWindow * squares - sum * sum;
    return spread > 0 ? static_cast<float>(-sum / sqrt(spread)) : 0;
  }
};

}  // namespace kiln
