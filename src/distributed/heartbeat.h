#pragma once

// Tells a rank that hangs from one that is only slow. The arrival of heartbeats is not enough for
// that, since their thread goes on while the main thread is stuck. So each carries counters of the
// main thread's progress.

#include <optional>
#include <string>
#include <vector>

#include "core/numeric.h"

namespace kiln::distributed {

/// Marks a scope in which this rank may be waiting for the others, such as a collective.
class Waiting {
 public:
  Waiting();
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;
  ~Waiting();
};

/// Marks a scope in which this rank takes training steps, so that no long pause is expected.
class Stepping {
 public:
  Stepping();
  Stepping(const Stepping&) = delete;
  Stepping& operator=(const Stepping&) = delete;
  ~Stepping();
};

/// What a rank tells rank 0 with each heartbeat.
struct Heartbeat {
  int64_t progress = 0;  ///< Grows whenever the rank gets work done.
  /// Collectives this rank has started. The rank with the lowest count is holding up the rest.
  int64_t waits = 0;
  int32_t waiting = 0;   ///< Its open `Waiting` scopes.
  int32_t stepping = 0;  ///< Its open `Stepping` scopes.

  [[nodiscard]] static Heartbeat of_this_process();
};

/// A run hangs if some rank is waiting, and no rank makes progress for the length of the timeout.
class HangDetector {
 public:
  /// The timeout is multiplied by this while any rank is starting, saving, validating or sampling.
  static constexpr int kTimeoutFactorBetweenSteps = 10;

  HangDetector(int ranks, double timeout) : latest_(ranks), timeout_(timeout) {}

  void note(int rank, const Heartbeat& heartbeat);
  /// Advances the detector's clock by `seconds`, and describes the hang if there now is one.
  [[nodiscard]] std::optional<std::string> after(double seconds);

 private:
  std::vector<Heartbeat> latest_;
  double timeout_;
  double stalled_seconds_ = 0;
};

}  // namespace kiln::distributed
