#pragma once

#include <csignal>
#include <map>

namespace kiln::cli {

/// From now on, a signal that ends the process first removes its unfinished outputs.
void clean_up_on_signals();

/// While this object lives, SIGINT, SIGTERM, SIGHUP and SIGPIPE are recorded instead of ending the
/// process, so that training can save first. A second SIGINT ends the process at once.
class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  /// Returns the first signal that arrived, or 0 if none has.
  [[nodiscard]] static int received();

 private:
  std::map<int, struct sigaction> before_;  ///< The handlers to restore, by signal.
};

}  // namespace kiln::cli
