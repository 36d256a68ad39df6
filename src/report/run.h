#pragma once

#include <map>

#include "report/chart.h"
#include "system/file.h"

namespace kiln::report {

struct Sample {
  std::string prompt;  ///< Empty if the log does not say where it ends.
  std::string continuation;
  std::string expected;  ///< The data's own answer, if the log has it.
};

/// What a run directory's files say, as far as they are whole.
struct Run {
  explicit Run(const Path& folder);

  /// A metric's finite values, with the step as x.
  [[nodiscard]] std::vector<Point> points(const std::string& field) const {
    return metrics.contains(field) ? metrics.at(field) : std::vector<Point>();
  }
  /// As `points`, with the tokens so far as x.
  [[nodiscard]] std::vector<Point> by_tokens(const std::string& field) const;
  /// As `points`, with the time in steps so far as x, in units of so many seconds.
  [[nodiscard]] std::vector<Point> by_time(const std::string& field, double unit) const;
  [[nodiscard]] double seconds() const;

  std::string name;
  uint64_t steps = 0;
  int64_t skipped = 0;
  std::map<std::string, std::vector<Point>> metrics;
  std::map<uint64_t, Sample> samples;
  std::map<std::string, std::string> settings;  ///< The flags and the facts of run.json.
};

}  // namespace kiln::report
