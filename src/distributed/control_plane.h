#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "distributed/heartbeat.h"
#include "distributed/rendezvous.h"

namespace kiln::distributed {

/// The links between rank 0 and the other ranks, and a thread that watches them. When any rank
/// fails, dies or hangs, that thread says why and ends the process: the main one may be inside a
/// collective that will never return.
class ControlPlane {
 public:
  ControlPlane(const Launch& launch, Rendezvous meeting);
  ControlPlane(const ControlPlane&) = delete;
  ControlPlane& operator=(const ControlPlane&) = delete;
  ~ControlPlane();

  /// From all ranks' messages, the reply to each.
  using Combine = std::function<std::vector<std::string>(const std::vector<std::string>&)>;
  /// All ranks call it, and rank 0 runs `combine`.
  std::string exchange(std::string message, const Combine& combine);

  /// Waits for all ranks, and stops watching them.
  void leave();
  /// Ends all ranks with this status.
  [[noreturn]] void abort(int status, const std::string& reason);

 private:
  struct Peer {
    int rank;
    Connection link;
    std::deque<std::string> inbox{};
    double silent_seconds = 0;
  };

  void watch();
  void hear(Peer& peer, bool is_ready, double seconds);
  void handle(Peer& peer, Message message);
  void keep_time(double seconds);
  void send(Peer& peer, const Message& message);
  void wake_watcher() const;
  void stop_watching();
  void dismiss_ranks(const Message& end);
  [[noreturn]] void end_process(const Message& end, bool tell_user);

  Launch launch_;
  int rank_;
  std::vector<pid_t> children_;
  Descriptor wake_;  ///< An eventfd.
  std::mutex mutex_;
  std::condition_variable news_;
  std::vector<Peer> peers_;
  HangDetector hangs_;
  std::optional<Message> failure_;  ///< The first that another rank reported.
  double seconds_since_failure_ = 0;
  bool is_over_ = false;
  std::thread watcher_;
};

}  // namespace kiln::distributed
