#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "distributed/heartbeat.h"
#include "distributed/rendezvous.h"

namespace kiln::distributed {

/// The connections between rank 0 and the other ranks, and a watchdog thread that monitors them.
/// When any rank fails, dies or hangs, the watchdog prints why and ends the process, because the
/// main thread may be inside a collective that will never return.
class ControlPlane {
 public:
  ControlPlane(const Launch& launch, Rendezvous joined);
  ControlPlane(const ControlPlane&) = delete;
  ControlPlane& operator=(const ControlPlane&) = delete;
  ~ControlPlane();

  /// Gives each rank the string at its index, and returns those that the ranks have for this one.
  /// All ranks must call it. It goes through rank 0, and serves only to set up the collectives.
  std::vector<std::string> exchange(const std::vector<std::string>& by_rank);
  /// Returns an address of this machine that the other ranks can reach. It is loopback if they all
  /// are on this one. All ranks must call it.
  [[nodiscard]] std::string reachable_address();

  /// Waits for all ranks, and stops watching them.
  void leave();
  /// Ends all ranks with this status.
  [[noreturn]] void abort(int status, const std::string& reason);
  /// For a collective that has failed. The usual cause is a lost rank, which the watchdog can name,
  /// so it gets a moment to end the run first.
  [[noreturn]] void abort_after_watchdog(const std::string& reason);

 private:
  struct Peer {
    int rank;
    Connection connection;
    std::deque<std::string> inbox{};
    double silent_seconds = 0;
  };

  std::vector<std::string> await_strings(Peer& peer, std::unique_lock<std::mutex>& lock);
  void run_watchdog();
  void receive_from(Peer& peer, bool is_ready, double seconds);
  void handle(Peer& peer, Message message);
  void check_timeouts(double seconds);
  void send(Peer& peer, const Message& message);
  void wake_watchdog() const;
  void stop_watchdog();
  void shut_down_ranks(const Message& end);
  [[noreturn]] void end_process(const Message& end, bool tell_user);

  Launch launch_;
  int rank_;
  std::vector<pid_t> children_;
  Descriptor wake_;  ///< An eventfd that interrupts the watchdog's poll.
  std::mutex mutex_;
  std::condition_variable message_arrived_;
  std::vector<Peer> peers_;
  HangDetector hangs_;
  std::optional<Message> failure_;  ///< The first error that another rank reported.
  double seconds_since_failure_ = 0;
  bool is_over_ = false;
  std::thread watchdog_;
};

}  // namespace kiln::distributed
