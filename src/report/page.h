#pragma once

#include <vector>

#include "system/file.h"

namespace kiln::report {

/// What runs along the bottom of the charts. Time is that in steps, without validation and saving.
enum class XAxis : uint8_t { kStep, kTokens, kTime };

struct PageOptions {
  XAxis x = XAxis::kStep;
  bool log_x = false;
  bool log_y = false;
  double smoothing = 0;  ///< See ChartStyle.
};

/// Returns one HTML page about these run directories. It has no script, and loads nothing.
[[nodiscard]] std::string page(const std::vector<Path>& runs, const PageOptions& options = {});

}  // namespace kiln::report
