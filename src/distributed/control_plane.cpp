#include "distributed/control_plane.h"

#include <sys/eventfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "core/check.h"
#include "system/log.h"

namespace kiln::distributed {
namespace {

using Kind = Message::Kind;

constexpr double kBeatSeconds = 0.1;
/// Most errors strike all ranks alike. This gives rank 0 time to meet the same one and report it as
/// its own.
constexpr double kFailureGraceSeconds = 0.5;

}  // namespace

ControlPlane::ControlPlane(const Launch& launch, Rendezvous meeting)
    : launch_(launch),
      rank_(meeting.rank),
      children_(std::move(meeting.children)),
      wake_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)),
      hangs_(launch.ranks, launch.timeout) {
  if (!wake_) fail("cannot watch the other ranks: {}", last_error());
  for (Connection& link : meeting.links)
    peers_.push_back({rank_ == 0 ? static_cast<int>(peers_.size()) + 1 : 0, std::move(link)});
  watcher_ = std::thread([this] { watch(); });
}

ControlPlane::~ControlPlane() { stop_watching(); }

std::string ControlPlane::exchange(std::string message, const Combine& combine) {
  const Waiting waiting;
  std::unique_lock lock(mutex_);
  std::vector<std::string> messages;
  if (rank_ == 0) {
    messages.push_back(std::move(message));
  } else {
    send(peers_[0], {Kind::kData, 0, std::move(message)});
  }
  for (Peer& peer : peers_) {
    news_.wait(lock, [&] { return !peer.inbox.empty(); });
    messages.push_back(std::move(peer.inbox.front()));
    peer.inbox.pop_front();
  }
  if (rank_ > 0) return std::move(messages[0]);
  lock.unlock();
  std::vector<std::string> replies = combine(messages);
  lock.lock();
  for (Peer& peer : peers_) send(peer, {Kind::kData, 0, std::move(replies.at(peer.rank))});
  return std::move(replies[0]);
}

void ControlPlane::leave() {
  exchange("", [](const std::vector<std::string>& messages) { return messages; });
  if (rank_ > 0) {
    watcher_.join();  // Rank 0's last message ends it.
    peers_.clear();
    return;
  }
  stop_watching();
  dismiss_ranks({Kind::kEnd});
}

void ControlPlane::abort(int status, const std::string& reason) {
  const Message end{Kind::kEnd, static_cast<uint8_t>(status), reason};
  std::unique_lock lock(mutex_);
  if (rank_ == 0) end_process(end, true);
  send(peers_[0], end);
  while (true) news_.wait(lock);  // For the watcher, which gets rank 0's answer or misses it.
}

void ControlPlane::watch() {
  std::unique_lock lock(mutex_);
  Clock::time_point last = Clock::now();
  Clock::time_point next_beat = last;
  std::vector<pollfd> sockets(peers_.size(), pollfd{});
  while (true) {
    // A job that was suspended as a whole finds that much time has passed, by no rank's fault.
    const Clock::time_point now = Clock::now();
    const double seconds = std::min(std::chrono::duration<double>(now - last).count(), 0.5);
    last = now;
    for (std::size_t i = 0; i < peers_.size(); ++i)
      hear(peers_[i], sockets[i].revents != 0, seconds);
    if (is_over_) return;
    keep_time(seconds);
    if (now >= next_beat) {
      const Heartbeat vitals = Heartbeat::of_this_process();
      hangs_.note(rank_, vitals);
      for (Peer& peer : peers_)
        peer.link.send({Kind::kBeat, 0, std::string(bytes_of_value(vitals))});
      next_beat = in_seconds(kBeatSeconds);
    }
    sockets.clear();
    for (const Peer& peer : peers_) sockets.push_back(peer.link.events());
    sockets.push_back({wake_.get(), POLLIN, 0});
    lock.unlock();
    wait_for(sockets, next_beat);
    if (eventfd_t count = 0; sockets.back().revents != 0) eventfd_read(wake_.get(), &count);
    lock.lock();
  }
}

void ControlPlane::hear(Peer& peer, bool is_ready, double seconds) {
  peer.silent_seconds = is_ready && peer.link.pump() ? 0 : peer.silent_seconds + seconds;
  while (std::optional<Message> message = peer.link.take()) handle(peer, std::move(*message));
  if (is_over_ || (!peer.link.is_closed() && peer.silent_seconds < launch_.timeout)) return;
  end_process({Kind::kEnd, kFailed,
               peer.link.is_closed()
                   ? fmt::format("rank {} has died, or its connection broke", peer.rank)
                   : fmt::format("rank {} has been silent for {} s", peer.rank, launch_.timeout)},
              true);
}

void ControlPlane::handle(Peer& peer, Message message) {
  if (message.kind == Kind::kData) {
    peer.inbox.push_back(std::move(message.body));
    news_.notify_one();
  } else if (message.kind == Kind::kBeat && message.body.size() == sizeof(Heartbeat)) {
    Heartbeat vitals;
    std::memcpy(static_cast<void*>(&vitals), message.body.data(), sizeof vitals);
    hangs_.note(peer.rank, vitals);
  } else if (message.kind == Kind::kEnd && rank_ > 0) {
    if (message.status != 0) end_process(message, !launch_.shares_output);
    is_over_ = true;
  } else if (message.kind == Kind::kEnd && !failure_) {
    message.body = fmt::format("rank {}: {}", peer.rank, message.body);
    failure_ = std::move(message);
  }
}

void ControlPlane::keep_time(double seconds) {
  if (rank_ > 0) return;
  if (failure_) {
    seconds_since_failure_ += seconds;
    if (seconds_since_failure_ > kFailureGraceSeconds) end_process(*failure_, true);
  } else if (const std::optional<std::string> hang = hangs_.after(seconds)) {
    end_process({Kind::kEnd, kFailed, *hang}, true);
  }
}

void ControlPlane::send(Peer& peer, const Message& message) {
  peer.link.send(message);
  if (peer.link.has_unsent()) wake_watcher();
}

void ControlPlane::wake_watcher() const { eventfd_write(wake_.get(), 1); }

void ControlPlane::stop_watching() {
  if (!watcher_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    is_over_ = true;
  }
  wake_watcher();
  watcher_.join();
}

void ControlPlane::dismiss_ranks(const Message& end) {
  for (Peer& peer : peers_) peer.link.send(end);
  // Closing a socket before the peer has could make it miss that message.
  const Clock::time_point deadline = in_seconds(0.5);
  for (Peer& peer : peers_) {
    while (peer.link.await(deadline)) continue;
  }
  for (const pid_t child : children_) kill(child, SIGKILL);
  for (const pid_t child : children_) waitpid(child, nullptr, 0);
}

void ControlPlane::end_process(const Message& end, bool tell_user) {
  alarm(2);  // In case stderr is what hangs.
  // Before the others are told, since a launcher may kill all ranks when the first one exits.
  if (tell_user) log_error(end.body);
  alarm(0);
  if (rank_ == 0) dismiss_ranks(end);
  _exit(end.status);
}

}  // namespace kiln::distributed
