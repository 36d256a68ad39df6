#pragma once

#include <string>
#include <vector>

namespace kiln::report {

struct Point {
  double step, value;
};

/// One run's finite values, in the order of their steps.
struct Series {
  std::string name;
  std::vector<Point> points;
};

/// Returns an HTML figure with a line chart in SVG, whose size does not grow with the number of
/// points. With no points, it returns an empty string.
[[nodiscard]] std::string chart(const std::string& title, const std::vector<Series>& runs,
                                bool from_zero);

}  // namespace kiln::report
