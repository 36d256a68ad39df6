#pragma once

#include <chrono>
#include <string>

namespace kiln {

/// Progress on stderr: one line that is redrawn on a terminal, or else a line now and then. Work
/// that ends quickly shows nothing.
class StatusLine {
 public:
  StatusLine();
  StatusLine(const StatusLine&) = delete;
  StatusLine& operator=(const StatusLine&) = delete;
  ~StatusLine();

  /// Shows the text if it is time to.
  void update(const std::string& text);
  /// Shows it now, as a line that stays.
  void keep(const std::string& text);

 private:
  void start_interval();

  std::chrono::steady_clock::time_point due_;
};

}  // namespace kiln
