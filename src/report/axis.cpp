#include "report/axis.h"

#include <algorithm>
#include <cmath>

namespace kiln::report {
namespace {

constexpr int kUsualTicks = 6;

std::vector<double> even_ticks(double low, double high, double least_tick) {
  const double level = std::max(std::abs(high), 1e-30);
  const double rough =
      std::max((high - low > 1e-4 * level ? high - low : level) / kUsualTicks, least_tick);
  const double power = std::pow(10, std::floor(std::log10(rough)));
  double tick = 1;
  for (const double factor : {10, 5, 2, 1}) tick = factor * power >= rough ? factor * power : tick;
  const double first = std::floor(low / tick);
  std::vector<double> ticks(1 +
                            std::max(1, static_cast<int>(std::ceil(high / tick - first - 1e-6))));
  for (std::size_t i = 0; i < ticks.size(); ++i) ticks[i] = (first + static_cast<double>(i)) * tick;
  return ticks;
}

/// 1, 2 and 5 in each decade if there are few decades, and otherwise only powers of ten.
std::vector<double> log_ticks(double low, double high) {
  const int first = static_cast<int>(std::floor(std::log10(low)));
  const int last = static_cast<int>(std::ceil(std::log10(high)));
  const int stride = (last - first + kUsualTicks - 1) / kUsualTicks;
  const std::vector<double> factors =
      high < 300 * low ? std::vector<double>{1, 2, 5} : std::vector<double>{1};
  std::vector<double> ticks;
  for (int decade = first; ticks.empty() || ticks.back() < high; decade += stride) {
    for (const double factor : factors) {
      const double tick = factor * std::pow(10, decade);
      if (tick <= low) ticks.clear();
      if (ticks.empty() || ticks.back() < high) ticks.push_back(tick);
    }
  }
  return ticks;
}

}  // namespace

// Within a narrow range, even ticks are the rounder ones on either kind of axis.
Axis::Axis(Range values, bool is_log, Range pixels, double least_tick)
    : is_log_(is_log),
      pixels_(pixels),
      ticks_(is_log && values.high > 3 * values.low
                 ? log_ticks(values.low, values.high)
                 : even_ticks(values.low, values.high, is_log ? 0 : least_tick)) {}

double Axis::place(double value) const {
  const auto scaled = [this](double v) { return is_log_ ? std::log(v) : v; };
  const double start = scaled(ticks_.front());
  return std::lerp(pixels_.low, pixels_.high,
                   (scaled(value) - start) / (scaled(ticks_.back()) - start));
}

}  // namespace kiln::report
