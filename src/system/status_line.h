#pragma once

#include <chrono>
#include <functional>
#include <string>

namespace kiln {

/// From now on, each `StatusLine::update` on this thread first calls `check`, which may throw to
/// end a long task such as a download. An empty function ends that.
void set_cancel_check(std::function<void()> check);

/// Shows progress on stderr. On a terminal it redraws one line, and elsewhere it adds a line every
/// few seconds. Work that ends quickly shows nothing.
class StatusLine {
 public:
  StatusLine();
  StatusLine(const StatusLine&) = delete;
  StatusLine& operator=(const StatusLine&) = delete;
  ~StatusLine();

  /// Shows the text, unless the last update was too recent.
  void update(const std::string& text);
  /// Shows the text now, as a line that later updates do not replace.
  void keep(const std::string& text);

 private:
  void start_interval();

  std::chrono::steady_clock::time_point due_;
};

}  // namespace kiln
