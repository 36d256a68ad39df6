#pragma once

#include <algorithm>
#include <vector>

namespace kiln {

/// The middle value, or the mean of the middle two. There must be at least one.
[[nodiscard]] inline double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values.at((values.size() - 1) / 2) + values.at(values.size() / 2)) / 2;
}

}  // namespace kiln
