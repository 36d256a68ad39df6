#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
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

  /// Takes each rank's message, and returns each rank's reply.
  using Combine = std::function<std::vector<std::string>(const std::vector<std::string>&)>;
  /// Sends a message to rank 0, which runs `combine`, and returns this rank's reply. All ranks must
  /// call it.
  std::string exchange(std::string message, const Combine& combine);

  /// Waits for all ranks, and stops watching them.
  void leave();
  /// Ends all ranks with this status.
  [[noreturn]] void abort(int status, const std::string& reason);

 private:
  struct Peer {
    int rank;
    Connection connection;
    std::deque<std::string> inbox{};
    double silent_seconds = 0;
  };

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
