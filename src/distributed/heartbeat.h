#pragma once

// Tells a rank that hangs from one that is slow. A heartbeat cannot: its thread lives on while the
// main one is stuck.

#include <optional>
#include <string>
#include <vector>

#include "core/numeric.h"

namespace kiln::distributed {

/// While one lives, this rank may be waiting for the others.
class Waiting {
 public:
  Waiting();
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;
  ~Waiting();
};

/// While one lives, this rank takes training steps, and has no excuse for a long pause.
class Stepping {
 public:
  Stepping();
  Stepping(const Stepping&) = delete;
  Stepping& operator=(const Stepping&) = delete;
  ~Stepping();
};

/// What a rank tells rank 0 with each heartbeat.
struct Heartbeat {
  int64_t progress = 0;  ///< Grows while it gets work done.
  int64_t waits = 0;     ///< Begun so far. All ranks have the same ones, so the fewest are late.
  int32_t waiting = 0;
  int32_t stepping = 0;

  [[nodiscard]] static Heartbeat of_this_process();
};

/// Ranks hang when one of them waits and none makes progress.
class HangDetector {
 public:
  /// A rank that starts, saves or does a chore gets so many times the timeout.
  static constexpr int kPatience = 10;

  HangDetector(int ranks, double timeout) : latest_(ranks), timeout_(timeout) {}

  void note(int rank, const Heartbeat& vitals);
  /// Lets time pass, and describes the hang if there is one.
  [[nodiscard]] std::optional<std::string> after(double seconds);

 private:
  std::vector<Heartbeat> latest_;
  double timeout_;
  double stalled_seconds_ = 0;
};

}  // namespace kiln::distributed
