#include "distributed/control_plane.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <asio/detached.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <csignal>

#include "core/check.h"
#include "system/log.h"
#include "system/partial_output.h"

namespace kiln::distributed {
namespace {

using Kind = Message::Kind;

constexpr double kHeartbeatSeconds = 0.1;
/// Most errors happen on all ranks alike. After another rank reports one, rank 0 gets this long to
/// run into it too, and to report it without a rank's number. It then waits as long for the ranks
/// to hang up, since closing a socket first could make one miss the last message.
constexpr double kGraceSeconds = 0.5;

}  // namespace

ControlPlane::ControlPlane(Rendezvous joined)
    : launch_(joined.launch),
      children_(std::move(joined.children)),
      io_(std::move(joined.links.io)),
      hangs_(launch_.ranks, launch_.timeout) {
  peers_.reserve(joined.links.sockets.size());
  for (Socket& socket : joined.links.sockets)
    peers_.push_back(
        {launch_.rank == 0 ? static_cast<int>(peers_.size()) + 1 : 0, std::move(socket)});
  for (Peer& peer : peers_) asio::co_spawn(*io_, listen_to(peer), asio::detached);
  asio::co_spawn(*io_, keep_time(), asio::detached);
  io_->restart();
  watchdog_ = std::thread([this] { io_->run(); });
}

ControlPlane::~ControlPlane() {
  io_->stop();
  if (watchdog_.joinable()) watchdog_.join();
}

void ControlPlane::leave() {
  if (launch_.rank == 0) asio::post(*io_, [this] { end_run(Message(Kind::kEnd), false); });
  watchdog_.join();
  peers_.clear();
}

void ControlPlane::abort(int status, const std::string& reason) {
  const Message end(Kind::kEnd, reason, static_cast<uint8_t>(status));
  asio::post(*io_, [&] { launch_.rank == 0 ? end_run(end, true) : post(peers_[0], end); });
  watchdog_.join();  // The watchdog ends the process, unless the run has already ended well.
  _exit(status);
}

void ControlPlane::abort_after_watchdog(const std::string& reason) {
  std::this_thread::sleep_for(std::chrono::seconds(2));
  abort(kFailed, reason);
}

Task<> ControlPlane::listen_to(Peer& peer) {
  try {
    while (true) {
      Message message = co_await receive(peer.socket);
      peer.silent_seconds = 0;
      handle(peer, std::move(message));
    }
  } catch (const std::system_error&) {
    peer.socket.close();
    lose(peer, "has died, or its connection broke");
  }
  if (std::ranges::none_of(peers_, [](const Peer& each) { return each.socket.is_open(); }))
    stop(end_status_.value_or(kFailed));
}

Task<> ControlPlane::keep_time() {
  asio::steady_timer timer(*io_);
  while (true) {
    const Heartbeat heartbeat = Heartbeat::of_this_process();
    hangs_.note(launch_.rank, heartbeat);
    for (Peer& peer : peers_) {
      if (peer.outbox.empty() && !end_status_) post(peer, message_of(Kind::kHeartbeat, heartbeat));
    }
    const Clock::time_point before = Clock::now();
    timer.expires_after(duration_of(kHeartbeatSeconds));
    co_await timer.async_wait();
    // The time is capped, so that a job that was suspended as a whole does not take the gap for a
    // silent rank.
    check_timeouts(std::min(std::chrono::duration<double>(Clock::now() - before).count(), 0.5));
  }
}

Task<> ControlPlane::empty_outbox(Peer& peer) {
  for (; !peer.outbox.empty(); peer.outbox.pop_front())
    co_await send(peer.socket, peer.outbox.front());
}

void ControlPlane::post(Peer& peer, Message message) {
  peer.outbox.push_back(std::move(message));
  if (peer.outbox.size() == 1) asio::co_spawn(*io_, empty_outbox(peer), asio::detached);
}

void ControlPlane::handle(const Peer& peer, Message message) {
  if (const auto heartbeat = message.as<Heartbeat>(Kind::kHeartbeat)) {
    hangs_.note(peer.rank, *heartbeat);
  } else if (message.kind == Kind::kEnd && launch_.rank > 0) {
    end_run(message, message.status != 0 && !launch_.shares_output);
  } else if (message.kind == Kind::kEnd && !failure_) {
    message.body = fmt::format("rank {}: {}", peer.rank, message.body);
    failure_ = std::move(message);
  }
}

void ControlPlane::check_timeouts(double seconds) {
  for (Peer& peer : peers_) {
    peer.silent_seconds += seconds;
    if (peer.silent_seconds >= launch_.timeout)
      lose(peer, fmt::format("has been silent for {} s", launch_.timeout));
  }
  if (launch_.rank > 0) return;
  if (failure_ || end_status_) seconds_since_news_ += seconds;
  if (end_status_) {
    if (seconds_since_news_ > kGraceSeconds) stop(*end_status_);
  } else if (failure_) {
    if (seconds_since_news_ > kGraceSeconds) end_run(*failure_, true);
  } else if (const std::optional<std::string> hang = hangs_.after(seconds)) {
    end_run(Message(Kind::kEnd, *hang, kFailed), true);
  }
}

void ControlPlane::lose(const Peer& peer, std::string_view how) {
  end_run(Message(Kind::kEnd, fmt::format("rank {} {}", peer.rank, how), kFailed), true);
}

void ControlPlane::end_run(const Message& end, bool tell_user) {
  if (end_status_) return;
  end_status_ = end.status;
  seconds_since_news_ = 0;
  alarm(2);  // If writing to stderr blocks, the alarm ends the process.
  // The error is printed before the other ranks are told to exit, since a launcher may kill all
  // ranks as soon as one has exited.
  if (tell_user) log_error(end.body);
  alarm(0);
  if (launch_.rank > 0) {
    stop(end.status);
    return;
  }
  for (Peer& peer : peers_) post(peer, end);
}

void ControlPlane::stop(uint8_t status) {
  for (const pid_t child : children_) kill(child, SIGKILL);
  for (const pid_t child : std::exchange(children_, {})) waitpid(child, nullptr, 0);
  io_->stop();
  if (status == 0) return;
  discard_partial_outputs();
  _exit(status);
}

}  // namespace kiln::distributed
