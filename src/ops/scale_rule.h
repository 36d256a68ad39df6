#pragma once

#include <cmath>

#include "ops/op.h"

namespace kiln {

/// Rescale's arithmetic, shared by the back ends.
struct ScaleRule {
  const float* seen;
  Fp8Scale* scales;
  int64_t ranks, count;
  float keep;

  static ScaleRule of(const Fp8Rescale& op) {
    return {op.seen.as<float>(), static_cast<Fp8Scale*>(op.scales.data()), op.seen.rows(),
            op.seen.cols(), op.keep};
  }

  KILN_HOST_DEVICE void apply(int64_t index) const {
    float peak = keep * scales[index].peak;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const float value = seen[rank * count + index];
      if (std::isfinite(value)) peak = fmaxf(peak, value);
    }
    // The floor keeps the product of two inverses a normal number.
    const int shift = peak > 0 ? 6 - ilogbf(fmaxf(peak, 0x1p-54F)) : 0;
    scales[index] = {ldexpf(1, -shift), ldexpf(1, shift), peak};
  }
};

}  // namespace kiln
