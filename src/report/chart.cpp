#include "report/chart.h"

#include <fmt/core.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "report/axis.h"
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

std::string label(double value) {
  const double size = std::abs(value);
  if (size >= 1e9 && size < 1e14) return fmt::format("{:.5g}B", value / 1e9);
  if (size >= 1e6 && size < 1e9) return fmt::format("{:.5g}M", value / 1e6);
  if (size >= 1e4 && size < 1e6) return fmt::format("{:.5g}k", value / 1e3);
  return fmt::format("{:.5g}", value);
}

/// An exponential moving average, corrected for its start at zero as TensorBoard's is.
std::vector<Point> smoothed(std::vector<Point> points, double kept) {
  double sum = 0;
  double weight = 0;
  for (Point& point : points) {
    sum = kept * sum + point.y;
    weight = kept * weight + 1;
    point.y = sum / weight;
  }
  return points;
}

/// A run of neighbouring points, which is drawn as one.
struct Bin {
  double x = 0, mean = 0, low = 0, high = 0;
};

/// Each bin takes an equal stretch of the axis, so a logarithmic one keeps the first steps apart.
std::vector<Bin> binned(const std::vector<Point>& points, const Axis& x) {
  const auto column = [&](std::size_t i) {
    return points.size() <= kMostPoints
               ? static_cast<double>(i)
               : std::floor((x.place(points[i].x) - kLeft) / (kRight - kLeft) * kMostPoints);
  };
  std::vector<Bin> bins;
  for (std::size_t first = 0, end = 1; first < points.size(); first = end++) {
    while (end < points.size() && column(end) == column(first)) ++end;
    Bin bin{0, 0, points[first].y, points[first].y};
    for (std::size_t j = first; j < end; ++j) {
      const auto size = static_cast<double>(end - first);
      bin = {bin.x + points[j].x / size, bin.mean + points[j].y / size,
             std::min(bin.low, points[j].y), std::max(bin.high, points[j].y)};
    }
    bins.push_back(bin);
  }
  return bins;
}

std::string grid(const Axis& x, const Axis& y, const std::string& x_label) {
  std::string svg;
  for (const double tick : y.ticks()) {
    const double at = y.place(tick);
    svg += fmt::format(
        R"(<path class="grid" d="M{} {:.1f}H{}"/><text x="{}" y="{:.1f}" text-anchor="end">{}</text>)",
        kLeft, at, kRight, kLeft - 6, at + 4, label(tick));
  }
  for (const double tick : x.ticks()) {
    svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)", x.place(tick),
                       kBottom + 18, label(tick));
  }
  return svg + fmt::format(R"(<text x="{}" y="{}" text-anchor="middle">{}</text>)",
                           (kLeft + kRight) / 2, kHeight - 6, x_label);
}

/// The line goes through each bin's mean, and a band shows its extremes, so that no spike is lost.
std::string curve(const Series& series, const Axis& x, const Axis& y, const ChartStyle& style) {
  const auto point = [&](double across, double up) {
    return fmt::format("{:.1f},{:.1f} ", x.place(across), y.place(up));
  };
  const std::vector<Bin> raw = binned(series.points, x);
  std::string band;
  std::string dots;
  for (const Bin& bin : raw) {
    if (raw.size() < series.points.size() || style.smoothing > 0)
      band.insert(0, point(bin.x, bin.high)).append(point(bin.x, bin.low));
    if (raw.size() > kMostDots || style.smoothing > 0) continue;
    dots += fmt::format(
        R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5"><title>{} {:.8g}: {:.5g}</title></circle>)",
        x.place(bin.x), y.place(bin.mean), style.x_label, bin.x, bin.mean);
  }
  std::string line;
  for (const Bin& bin : binned(smoothed(series.points, style.smoothing), x))
    line += point(bin.x, bin.mean);
  return fmt::format(R"(<title>{}</title><polygon points="{}"/><polyline points="{}"/>{})",
                     html_text(series.name), band, line, dots);
}

}  // namespace

std::string chart(const std::string& title, std::vector<Series> runs, const ChartStyle& style) {
  Axis::Range across{style.log_x ? HUGE_VAL : 0, -HUGE_VAL};
  Axis::Range up{style.from_zero && !style.log_y ? 0 : HUGE_VAL, -HUGE_VAL};
  for (Series& series : runs) {
    std::erase_if(series.points, [&](const Point& point) {
      return (style.log_x && point.x < FLT_MIN) || (style.log_y && point.y < FLT_MIN);
    });
    for (const Point& point : series.points) {
      across = {std::min(across.low, point.x), std::max(across.high, point.x)};
      up = {std::min(up.low, point.y), std::max(up.high, point.y)};
    }
  }
  if (std::isinf(across.high)) return "";
  const Axis x(across, style.log_x, {kLeft, kRight}, style.x_label == "step" ? 1 : 0);
  const Axis y({up.low, std::max(up.low, up.high)}, style.log_y, {kBottom, kTop});
  std::string svg = grid(x, y, style.x_label);
  for (std::size_t run = 0; run < runs.size(); ++run)
    svg += fmt::format(R"(<g class="{}">{}</g>)", colour_class(run), curve(runs[run], x, y, style));
  const std::string notes =
      fmt::format("{}{}", style.log_y ? " · log scale" : "",
                  style.smoothing > 0 ? fmt::format(" · smoothed by {}", style.smoothing) : "");
  return fmt::format(
      R"(<figure><figcaption>{0}<small>{1}</small></figcaption><svg viewBox="0 0 {2} {3}" role="img" aria-label="{0} by {4}">{5}</svg></figure>)"
      "\n",
      title, notes, kWidth, kHeight, style.x_label, svg);
}

}  // namespace kiln::report
