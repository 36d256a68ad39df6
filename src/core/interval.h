#pragma once

#include <cstdint>
#include <span>

namespace kiln {

/// A sample's mean, with a 95% confidence interval for the mean of what it was drawn from.
struct Interval {
  double mean = 0, low = 0, high = 0;
};

/// Wilson's interval, for a share of successes.
[[nodiscard]] Interval interval_of_share(std::int64_t successes, std::int64_t count);
/// Student's interval. Its ends are infinite for fewer than two values.
[[nodiscard]] Interval interval_of_mean(std::span<const double> values);

}  // namespace kiln
