#pragma once

#include <cmath>

#include "ops/op.h"

namespace kiln {

/// Screen's arithmetic, shared by the back ends.
struct OutlierRule {
  OutlierLimits limits;
  float *windows, *z, *admitted;
  int32_t* seen;

  static OutlierRule of(const OutlierCheck& op) {
    return {op.limits, op.windows.as<float>(), op.z.as<float>(), op.admitted.as<float>(),
            op.seen.as<int32_t>()};
  }

  /// `rings` is `windows`, or a copy of it that is quicker to read.
  KILN_HOST_DEVICE void apply(float loss, float norm, float* rings) const {
    z[0] = z[1] = *admitted = NAN;
    if (!std::isfinite(loss) || !std::isfinite(norm)) return;
    const int64_t before = *seen;
    const int64_t place = before % kOutlierWindow;
    // Only the place in the ring and whether it is full matter, so the count need not overflow.
    *seen = static_cast<int32_t>(before + 1 < 2 * kOutlierWindow ? before + 1 : kOutlierWindow);
    windows[place] = rings[place] = loss;
    windows[kOutlierWindow + place] = rings[kOutlierWindow + place] = norm;
    if (before >= kOutlierWindow) {
      const float loss_z = z[0] = z_score(rings, loss);
      const float norm_z = z[1] = z_score(rings + kOutlierWindow, norm);
      if (limits.loss > 0 && loss_z > limits.loss) return;
      if (limits.norm > 0 && norm_z > limits.norm) return;
    }
    *admitted = norm;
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
