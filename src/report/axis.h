#pragma once

#include <vector>

namespace kiln::report {

/// Covers a range of values with a few round ticks, and maps it to pixels.
class Axis {
 public:
  struct Range {
    double low, high;
  };

  /// A logarithmic axis needs positive values.
  Axis(Range values, bool is_log, Range pixels, double least_tick = 0);

  [[nodiscard]] const std::vector<double>& ticks() const { return ticks_; }
  [[nodiscard]] double place(double value) const;

 private:
  bool is_log_;
  Range pixels_;
  std::vector<double> ticks_;  ///< The first and the last are the ends of the axis.
};

}  // namespace kiln::report
