#pragma once

#include <string>
#include <vector>

namespace kiln::report {

struct Point {
  double x, y;
};

/// One run's finite values, from left to right.
struct Series {
  std::string name;
  std::vector<Point> points;
};

struct ChartStyle {
  std::string x_label;
  bool from_zero = false;  ///< A linear y axis starts at 0.
  bool log_x = false;      ///< A logarithmic axis leaves out the points that are not positive.
  bool log_y = false;
  /// The share of a moving average that each point keeps. The raw values show faintly behind it.
  double smoothing = 0;
};

/// Returns an HTML figure with a line chart in SVG, whose size does not grow with the number of
/// points. With no points, it returns an empty string.
[[nodiscard]] std::string chart(const std::string& title, std::vector<Series> runs,
                                const ChartStyle& style);

}  // namespace kiln::report
