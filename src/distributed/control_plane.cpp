#include "distributed/control_plane.h"

#include <sys/eventfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "core/check.h"
#include "system/log.h"
#include "system/partial_output.h"

namespace kiln::distributed {
namespace {

using Kind = Message::Kind;

constexpr double kHeartbeatSeconds = 0.1;
/// Most errors happen on all ranks alike. After another rank reports one, rank 0 gets this long to
/// run into it too, and to report it without a rank's number.
constexpr double kFailureGraceSeconds = 0.5;

}  // namespace

ControlPlane::ControlPlane(const Launch& launch, Rendezvous joined)
    : launch_(launch),
      rank_(joined.rank),
      children_(std::move(joined.children)),
      wake_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)),
      hangs_(launch.ranks, launch.timeout) {
  if (!wake_) fail("cannot watch the other ranks: {}", last_error());
  for (Connection& connection : joined.connections)
    peers_.push_back({rank_ == 0 ? static_cast<int>(peers_.size()) + 1 : 0, std::move(connection)});
  watchdog_ = std::thread([this] { run_watchdog(); });
}

ControlPlane::~ControlPlane() { stop_watchdog(); }

std::vector<std::string> ControlPlane::await_strings(Peer& peer,
                                                     std::unique_lock<std::mutex>& lock) {
  message_arrived_.wait(lock, [&] { return !peer.inbox.empty(); });
  std::vector<std::string> strings = unpacked(peer.inbox.front());
  peer.inbox.pop_front();
  if (std::ssize(strings) != launch_.ranks)
    end_process({Kind::kEnd, kFailed, fmt::format("rank {} is out of step", peer.rank)}, true);
  return strings;
}

std::vector<std::string> ControlPlane::exchange(const std::vector<std::string>& by_rank) {
  const Waiting waiting;
  std::unique_lock lock(mutex_);
  if (rank_ > 0) {
    send(peers_[0], {Kind::kData, 0, packed(by_rank)});
    return await_strings(peers_[0], lock);
  }
  std::vector<std::vector<std::string>> to_rank(launch_.ranks);
  for (int from = 0; from < launch_.ranks; ++from) {
    const std::vector<std::string> theirs =
        from == 0 ? by_rank : await_strings(peers_[from - 1], lock);
    for (int to = 0; to < launch_.ranks; ++to) to_rank[to].push_back(theirs[to]);
  }
  for (Peer& peer : peers_) send(peer, {Kind::kData, 0, packed(to_rank[peer.rank])});
  return to_rank[0];
}

std::string ControlPlane::reachable_address() {
  std::string own;
  {
    const std::scoped_lock lock(mutex_);
    for (const Peer& peer : peers_) {
      if (own.empty() || is_loopback(own)) own = peer.connection.own_address();
    }
  }
  // A rank that reached rank 0 over loopback is on its machine, and so has its address too.
  const std::string roots = exchange(std::vector(launch_.ranks, own))[0];
  return is_loopback(own) ? roots : own;
}

void ControlPlane::leave() {
  exchange(std::vector<std::string>(launch_.ranks));
  if (rank_ > 0) {
    watchdog_.join();  // The watchdog returns when rank 0's final message arrives.
    peers_.clear();
    return;
  }
  stop_watchdog();
  shut_down_ranks({Kind::kEnd});
}

void ControlPlane::abort(int status, const std::string& reason) {
  const Message end{Kind::kEnd, static_cast<uint8_t>(status), reason};
  std::unique_lock lock(mutex_);
  if (rank_ == 0) end_process(end, true);
  send(peers_[0], end);
  // The watchdog ends the process, when rank 0 answers or when it times out.
  while (true) message_arrived_.wait(lock);
}

void ControlPlane::abort_after_watchdog(const std::string& reason) {
  std::this_thread::sleep_for(std::chrono::seconds(2));
  abort(kFailed, reason);
}

void ControlPlane::run_watchdog() {
  std::unique_lock lock(mutex_);
  Clock::time_point last = Clock::now();
  Clock::time_point next_heartbeat = last;
  std::vector<pollfd> sockets(peers_.size(), pollfd{});
  while (true) {
    // The elapsed time is capped, so that a job that was suspended as a whole does not take the gap
    // for a silent rank.
    const Clock::time_point now = Clock::now();
    const double seconds = std::min(std::chrono::duration<double>(now - last).count(), 0.5);
    last = now;
    for (std::size_t i = 0; i < peers_.size(); ++i)
      receive_from(peers_[i], sockets[i].revents != 0, seconds);
    if (is_over_) return;
    check_timeouts(seconds);
    if (now >= next_heartbeat) {
      const Heartbeat heartbeat = Heartbeat::of_this_process();
      hangs_.note(rank_, heartbeat);
      for (Peer& peer : peers_) peer.connection.send(message_of(Kind::kHeartbeat, heartbeat));
      next_heartbeat = in_seconds(kHeartbeatSeconds);
    }
    sockets.clear();
    for (const Peer& peer : peers_) sockets.push_back(peer.connection.events());
    sockets.push_back({wake_.get(), POLLIN, 0});
    lock.unlock();
    wait_for(sockets, next_heartbeat);
    if (eventfd_t count = 0; sockets.back().revents != 0) eventfd_read(wake_.get(), &count);
    lock.lock();
  }
}

void ControlPlane::receive_from(Peer& peer, bool is_ready, double seconds) {
  peer.silent_seconds = is_ready && peer.connection.transfer() ? 0 : peer.silent_seconds + seconds;
  while (std::optional<Message> message = peer.connection.take()) handle(peer, std::move(*message));
  if (is_over_ || (!peer.connection.is_closed() && peer.silent_seconds < launch_.timeout)) return;
  end_process({Kind::kEnd, kFailed,
               peer.connection.is_closed()
                   ? fmt::format("rank {} has died, or its connection broke", peer.rank)
                   : fmt::format("rank {} has been silent for {} s", peer.rank, launch_.timeout)},
              true);
}

void ControlPlane::handle(Peer& peer, Message message) {
  if (message.kind == Kind::kData) {
    peer.inbox.push_back(std::move(message.body));
    message_arrived_.notify_one();
  } else if (const auto heartbeat = message.as<Heartbeat>(Kind::kHeartbeat)) {
    hangs_.note(peer.rank, *heartbeat);
  } else if (message.kind == Kind::kEnd && rank_ > 0) {
    if (message.status != 0) end_process(message, !launch_.shares_output);
    is_over_ = true;
  } else if (message.kind == Kind::kEnd && !failure_) {
    message.body = fmt::format("rank {}: {}", peer.rank, message.body);
    failure_ = std::move(message);
  }
}

void ControlPlane::check_timeouts(double seconds) {
  if (rank_ > 0) return;
  if (failure_) {
    seconds_since_failure_ += seconds;
    if (seconds_since_failure_ > kFailureGraceSeconds) end_process(*failure_, true);
  } else if (const std::optional<std::string> hang = hangs_.after(seconds)) {
    end_process({Kind::kEnd, kFailed, *hang}, true);
  }
}

void ControlPlane::send(Peer& peer, const Message& message) {
  peer.connection.send(message);
  if (peer.connection.has_unsent()) wake_watchdog();
}

void ControlPlane::wake_watchdog() const { eventfd_write(wake_.get(), 1); }

void ControlPlane::stop_watchdog() {
  if (!watchdog_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    is_over_ = true;
  }
  wake_watchdog();
  watchdog_.join();
}

void ControlPlane::shut_down_ranks(const Message& end) {
  for (Peer& peer : peers_) peer.connection.send(end);
  // Closing a socket before the peer has could make it miss that message.
  const Clock::time_point deadline = in_seconds(0.5);
  for (Peer& peer : peers_) {
    while (peer.connection.await(deadline)) continue;
  }
  for (const pid_t child : children_) kill(child, SIGKILL);
  for (const pid_t child : children_) waitpid(child, nullptr, 0);
}

void ControlPlane::end_process(const Message& end, bool tell_user) {
  alarm(2);  // If writing to stderr blocks, the alarm ends the process.
  // The error is printed before the other ranks are told to exit, since a launcher may kill all
  // ranks as soon as one has exited.
  if (tell_user) log_error(end.body);
  alarm(0);
  if (rank_ == 0) shut_down_ranks(end);
  discard_partial_outputs();
  _exit(end.status);
}

}  // namespace kiln::distributed
