#pragma once

#include <csignal>
#include <map>

#include "kiln/error.h"

namespace kiln {

/// A signal ended the run in good order. The program exits with 128 plus its number.
class Interrupted : public Error {
 public:
  Interrupted(int number, const std::string& message) : Error(message), signal(number) {}
  int signal;
};

/// While it lives, SIGINT, SIGTERM, SIGHUP and SIGPIPE only ask the run to stop. A second SIGINT
/// ends the process at once.
class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  /// The first that came, or 0.
  [[nodiscard]] static int received();

 private:
  std::map<int, struct sigaction> before_;
};

}  // namespace kiln
