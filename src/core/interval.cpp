#include "core/interval.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace kiln {
namespace {

constexpr double kZ = 1.959964;  ///< The normal distribution's 97.5th percentile.

/// The same percentile of Student's t. Beyond the table, its series in 1 / freedom errs by under
/// 0.3%.
double t_percentile(std::size_t freedom) {
  constexpr std::array kFirst{12.7062, 4.3027, 3.1824, 2.7764, 2.5706, 2.4469, 2.3646};
  if (freedom <= kFirst.size()) return kFirst.at(freedom - 1);
  const auto n = static_cast<double>(freedom);
  const double square = kZ * kZ;
  return kZ * (1 + (square + 1) / (4 * n) + (5 * square * square + 16 * square + 3) / (96 * n * n));
}

}  // namespace

Interval interval_of_share(std::int64_t successes, std::int64_t count) {
  const auto n = static_cast<double>(count);
  const double share = static_cast<double>(successes) / n;
  const double pull = kZ * kZ / n;
  const double centre = (share + pull / 2) / (1 + pull);
  const double radius = kZ * std::sqrt((share * (1 - share) + pull / 4) / n) / (1 + pull);
  return {share, std::clamp(centre - radius, 0.0, share), std::clamp(centre + radius, share, 1.0)};
}

Interval interval_of_mean(std::span<const double> values) {
  const auto n = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / n;
  if (values.size() < 2) return {mean, -HUGE_VAL, HUGE_VAL};
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  const double radius = t_percentile(values.size() - 1) * std::sqrt(squares / (n - 1) / n);
  return {mean, mean - radius, mean + radius};
}

}  // namespace kiln
