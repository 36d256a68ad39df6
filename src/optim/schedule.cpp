#include "optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace kiln {
namespace {

double progress(int64_t step, int64_t from, int64_t to) {
  return static_cast<double>(step - from) / static_cast<double>(to - from);
}

/// From 1 at the peak to 0 at the end.
double height(const Schedule& s, int64_t step) {
  switch (s.decay) {
    case Decay::kCosine:
      return (1 + std::cos(std::numbers::pi * progress(step, s.warmup, s.steps))) / 2;
    case Decay::kLinear:
      return 1 - progress(step, s.warmup, s.steps);
    case Decay::kWsd: {
      const int64_t stable_until = s.steps * 4 / 5;
      return step < stable_until ? 1 : 1 - std::sqrt(progress(step, stable_until, s.steps));
    }
    case Decay::kConstant:
      break;
  }
  return 1;
}

}  // namespace

std::optional<Decay> decay_named(std::string_view name) {
  const auto* found = std::find(kDecayNames.begin(), kDecayNames.end(), name);
  return found == kDecayNames.end()
             ? std::nullopt
             : std::optional(static_cast<Decay>(found - kDecayNames.begin()));
}

float Schedule::rate(int64_t step) const {
  const double fraction = step < warmup
                              ? progress(step + 1, 0, warmup)
                              : final_fraction + (1 - final_fraction) * height(*this, step);
  const int64_t rewarmed = rewarm.start + rewarm.steps;
  if (step < rewarm.start || step >= rewarmed) return static_cast<float>(peak * fraction);
  return static_cast<float>(
      std::lerp(rewarm.from, peak * fraction, progress(step + 1, rewarm.start, rewarmed)));
}

}  // namespace kiln
