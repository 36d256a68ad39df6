#pragma once

#include <deque>
#include <thread>

#include "distributed/heartbeat.h"
#include "distributed/rendezvous.h"

namespace kiln::distributed {

/// The connections between rank 0 and the other ranks, and a watchdog thread that monitors them.
/// When any rank fails, dies or hangs, the watchdog prints why and ends the process, because the
/// main thread may be inside a collective that will never return.
class ControlPlane {
 public:
  explicit ControlPlane(Rendezvous joined);
  ControlPlane(const ControlPlane&) = delete;
  ControlPlane& operator=(const ControlPlane&) = delete;
  ~ControlPlane();

  /// Stops watching the ranks, all of which must have done their work.
  void leave();
  /// Ends all ranks with this status.
  [[noreturn]] void abort(int status, const std::string& reason);
  /// For a collective that has failed. The usual cause is a lost rank, which the watchdog can name,
  /// so it gets a moment to end the run first.
  [[noreturn]] void abort_after_watchdog(const std::string& reason);

 private:
  struct Peer {
    int rank;
    Socket socket;
    std::deque<Message> outbox{};
    double silent_seconds = 0;
  };

  // The private functions run on the watchdog's thread, which alone touches the peers.
  Task<> listen_to(Peer& peer);
  Task<> keep_time();
  static Task<> empty_outbox(Peer& peer);
  void post(Peer& peer, Message message);
  void handle(const Peer& peer, Message message);
  void check_timeouts(double seconds);
  void lose(const Peer& peer, std::string_view how);
  /// Settles how the run ends, unless that is settled. Rank 0 then tells the others.
  void end_run(const Message& end, bool tell_user);
  void stop(uint8_t status);

  Launch launch_;
  std::vector<pid_t> children_;
  std::unique_ptr<asio::io_context> io_;
  std::vector<Peer> peers_;
  HangDetector hangs_;
  std::optional<Message> failure_;     ///< The first error that another rank reported.
  std::optional<uint8_t> end_status_;  ///< Set by `end_run`.
  double seconds_since_news_ = 0;      ///< Since the later of those two.
  std::thread watchdog_;
};

}  // namespace kiln::distributed
