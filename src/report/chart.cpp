#include "report/chart.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "report/html.h"

namespace kiln::report {
namespace {

constexpr double kWidth = 560;
constexpr double kHeight = 290;
constexpr double kLeft = 58;
constexpr double kRight = kWidth - 22;
constexpr double kTop = 10;
constexpr double kBottom = kHeight - 42;
constexpr std::size_t kMostPoints = 400;
constexpr std::size_t kMostDots = 60;

/// Covers a range of values with a few round ticks, and maps it to the pixels from `from` to `to`.
class Axis {
 public:
  Axis(double low, double high, double least_tick, double from, double to) : from_(from), to_(to) {
    const double level = std::max(std::abs(high), 1e-30);
    const double rough = std::max((high - low > 1e-4 * level ? high - low : level) / 6, least_tick);
    const double power = std::pow(10, std::floor(std::log10(rough)));
    for (const double factor : {10, 5, 2, 1})
      tick_ = factor * power >= rough ? factor * power : tick_;
    first_ = std::floor(low / tick_);
    ticks_ = std::max(1, static_cast<int>(std::ceil(high / tick_ - first_ - 1e-6)));
  }

  [[nodiscard]] int ticks() const { return ticks_; }
  [[nodiscard]] double value_of(int tick) const { return (first_ + tick) * tick_; }
  [[nodiscard]] double place(double value) const {
    return from_ + (to_ - from_) * (value / tick_ - first_) / ticks_;
  }

 private:
  double from_, to_;
  double tick_ = 1;
  double first_ = 0;
  int ticks_ = 1;
};

std::string label(double value) {
  const double size = std::abs(value);
  if (size >= 1e6 && size < 1e9) return fmt::format("{:.5g}M", value / 1e6);
  if (size >= 1e4 && size < 1e6) return fmt::format("{:.5g}k", value / 1e3);
  return fmt::format("{:.5g}", value);
}

/// A run of neighbouring points, which is drawn as one.
struct Bin {
  double step = 0, mean = 0, low = 0, high = 0;
};

std::vector<Bin> binned(const std::vector<Point>& points) {
  const std::size_t count = std::min(points.size(), kMostPoints);
  std::vector<Bin> bins;
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t first = i * points.size() / count;
    const std::size_t end = (i + 1) * points.size() / count;
    Bin bin{0, 0, points[first].value, points[first].value};
    for (std::size_t j = first; j < end; ++j) {
      const auto size = static_cast<double>(end - first);
      bin = {bin.step + points[j].step / size, bin.mean + points[j].value / size,
             std::min(bin.low, points[j].value), std::max(bin.high, points[j].value)};
    }
    bins.push_back(bin);
  }
  return bins;
}

std::string grid(const Axis& x, const Axis& y) {
  std::string svg;
  for (int tick = 0; tick <= y.ticks(); ++tick) {
    const double at = y.place(y.value_of(tick));
    svg += fmt::format(
        R"(<path class="grid" d="M{} {:.1f}H{}"/><text x="{}" y="{:.1f}" text-anchor="end">{}</text>)",
        kLeft, at, kRight, kLeft - 6, at + 4, label(y.value_of(tick)));
  }
  for (int tick = 0; tick <= x.ticks(); ++tick) {
    svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)",
                       x.place(x.value_of(tick)), kBottom + 18, label(x.value_of(tick)));
  }
  return svg + fmt::format(R"(<text x="{}" y="{}" text-anchor="middle">step</text>)",
                           (kLeft + kRight) / 2, kHeight - 6);
}

/// The line goes through each bin's mean, and a band shows its extremes, so that no spike is lost.
std::string curve(const Series& series, const Axis& x, const Axis& y) {
  const auto point = [&](double step, double value) {
    return fmt::format("{:.1f},{:.1f} ", x.place(step), y.place(value));
  };
  const std::vector<Bin> bins = binned(series.points);
  std::string line;
  std::string band;
  std::string dots;
  for (const Bin& bin : bins) {
    line += point(bin.step, bin.mean);
    if (bins.size() < series.points.size())
      band.insert(0, point(bin.step, bin.high)).append(point(bin.step, bin.low));
    if (bins.size() > kMostDots) continue;
    dots += fmt::format(
        R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5"><title>step {:.0f}: {:.5g}</title></circle>)",
        x.place(bin.step), y.place(bin.mean), bin.step, bin.mean);
  }
  return fmt::format(R"(<title>{}</title><polygon points="{}"/><polyline points="{}"/>{})",
                     html_text(series.name), band, line, dots);
}

}  // namespace

std::string chart(const std::string& title, const std::vector<Series>& runs, bool from_zero) {
  double last_step = 0;
  double low = from_zero ? 0 : HUGE_VAL;
  double high = -HUGE_VAL;
  for (const Series& series : runs) {
    for (const Point& point : series.points) {
      last_step = std::max(last_step, point.step);
      low = std::min(low, point.value);
      high = std::max(high, point.value);
    }
  }
  if (last_step == 0) return "";
  const Axis x(0, last_step, 1, kLeft, kRight);
  const Axis y(low, std::max(low, high), 0, kBottom, kTop);
  std::string svg = grid(x, y);
  for (std::size_t run = 0; run < runs.size(); ++run)
    svg += fmt::format(R"(<g class="{}">{}</g>)", colour_class(run), curve(runs[run], x, y));
  return fmt::format(
      R"(<figure><figcaption>{0}</figcaption><svg viewBox="0 0 {1} {2}" role="img" aria-label="{0} by step">{3}</svg></figure>)"
      "\n",
      title, kWidth, kHeight, svg);
}

}  // namespace kiln::report
