#include "distributed/mesh.h"

#include <openssl/crypto.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <list>

#include "core/check.h"
#include "distributed/handshake.h"

namespace kiln::distributed {
namespace {

/// The control plane's watchdog tells a hang from a slow rank, so the mesh itself never gives up.
constexpr Clock::time_point kNoDeadline = Clock::time_point::max();

/// The bytes that are still to be sent and received on one connection.
struct PendingBytes {
  std::span<const char> out;
  std::span<char> in;

  /// Moves what the socket takes and has without blocking. Returns false if the connection is lost.
  bool advance(const Descriptor& socket) {
    const auto shorten = [](auto& bytes, ssize_t moved) {
      if (moved > 0) bytes = bytes.subspan(moved);
      return moved > 0 || (moved < 0 && (errno == EAGAIN || errno == EINTR));
    };
    return (out.empty() ||
            shorten(out, send(socket.get(), out.data(), out.size(), MSG_NOSIGNAL))) &&
           (in.empty() || shorten(in, recv(socket.get(), in.data(), in.size(), 0)));
  }

  [[nodiscard]] pollfd events(const Descriptor& socket) const {
    const int wanted = (out.empty() ? 0 : POLLOUT) | (in.empty() ? 0 : POLLIN);
    return {socket.get(), static_cast<int16_t>(wanted), 0};
  }
};

class Mesh final : public Transport {
 public:
  Mesh(std::shared_ptr<ControlPlane> control_plane, int rank, int ranks)
      : control_plane_(std::move(control_plane)), rank_(rank) {
    for (int peer = 0; peer < ranks; ++peer) sockets_.emplace_back(-1);
    or_abort([&] { connect(); });
  }

  /// Each rank gets all terms of its own part, and adds them in the order of the ranks, so the sum
  /// has the same bits whichever terms arrive first.
  void reduce_scatter(const float* whole, float* own, const std::vector<int>& counts) override {
    const std::size_t count = counts[rank_];
    terms_.resize(count * counts.size());
    std::vector<PendingBytes> transfers;
    transfers.reserve(counts.size());
    for (std::size_t peer = 0; peer < counts.size(); whole += counts[peer++]) {
      transfers.push_back(
          {bytes_of(std::span(whole, counts[peer])),
           {reinterpret_cast<char*>(terms_.data() + peer * count), count * sizeof(float)}});
    }
    or_abort([&] { all_to_all(transfers); });
    std::fill_n(own, count, 0.0F);
    for (std::size_t peer = 0; peer < counts.size(); ++peer)
      std::transform(own, own + count, terms_.data() + peer * count, own, std::plus());
  }

  void all_gather(const char* own, char* whole, const std::vector<int>& counts) override {
    std::vector<PendingBytes> transfers;
    transfers.reserve(counts.size());
    for (std::size_t peer = 0; peer < counts.size(); whole += counts[peer++])
      transfers.push_back({std::span(own, counts[rank_]), std::span(whole, counts[peer])});
    or_abort([&] { all_to_all(transfers); });
  }

 private:
  /// Each rank calls the ranks below it, and opens with a random ticket that the rank it calls has
  /// given it. Tickets travel over the control plane, which only the job's own ranks have joined.
  void connect() {
    const std::string host = control_plane_->reachable_address();
    const Descriptor listener = listen_as(host, 0);
    std::vector<Nonce> tickets(sockets_.size());
    std::vector<std::string> invitations;
    invitations.reserve(tickets.size());
    for (Nonce& ticket : tickets) {
      ticket = random_nonce();
      invitations.push_back(
          packed({host, std::to_string(port_of(listener)), std::string(bytes_of_value(ticket))}));
    }
    invitations = control_plane_->exchange(invitations);

    const Waiting waiting;
    for (int peer = 0; peer < rank_; ++peer) {
      const std::vector<std::string> parts = unpacked(invitations[peer]);
      sockets_[peer] = connect_to(parts.at(0), std::stoi(parts.at(1)), kNoDeadline);
      std::vector<PendingBytes> transfers(sockets_.size());
      transfers[peer].out = parts.at(2);
      all_to_all(transfers);
    }
    admit_higher_ranks(listener, tickets);
  }

  /// Callers are read side by side, so a stranger that says nothing holds up no rank.
  void admit_higher_ranks(const Descriptor& listener, const std::vector<Nonce>& tickets) {
    struct Caller {
      Descriptor socket;
      std::array<char, sizeof(Nonce)> ticket{};
      PendingBytes unread{{}, ticket};
    };
    constexpr std::size_t kMostStrangers = 64;
    std::list<Caller> callers;
    const auto is_missing = [](const Descriptor& socket) { return !socket; };
    while (std::any_of(sockets_.begin() + rank_ + 1, sockets_.end(), is_missing)) {
      std::vector<pollfd> events{{listener.get(), POLLIN, 0}};
      for (const Caller& caller : callers) events.push_back(caller.unread.events(caller.socket));
      wait_for(events, kNoDeadline);
      if (Descriptor socket = accept_from(listener)) callers.emplace_back(std::move(socket));
      if (callers.size() > sockets_.size() + kMostStrangers) callers.pop_front();
      callers.remove_if([&](Caller& caller) {
        if (!caller.unread.advance(caller.socket)) return true;
        if (!caller.unread.in.empty()) return false;
        for (std::size_t peer = rank_ + 1; peer < sockets_.size(); ++peer) {
          if (!sockets_[peer] &&
              CRYPTO_memcmp(caller.ticket.data(), tickets[peer].data(), sizeof(Nonce)) == 0)
            std::swap(sockets_[peer], caller.socket);
        }
        return true;
      });
    }
  }

  /// `transfers` has an entry for each rank. This rank's own is a copy, which may be in place.
  void all_to_all(std::vector<PendingBytes>& transfers) const {
    const PendingBytes own = std::exchange(transfers[rank_], {});
    if (!own.in.empty()) std::memmove(own.in.data(), own.out.data(), own.in.size());
    std::vector<pollfd> events;
    do {
      if (!events.empty()) wait_for(events, kNoDeadline);
      events.clear();
      for (std::size_t peer = 0; peer < sockets_.size(); ++peer) {
        if (!transfers[peer].advance(sockets_[peer])) fail("the connection to rank {} broke", peer);
        if (const pollfd wanted = transfers[peer].events(sockets_[peer]); wanted.events != 0)
          events.push_back(wanted);
      }
    } while (!events.empty());
  }

  template <class Work>
  void or_abort(const Work& work) const {
    try {
      work();
    } catch (const std::exception& error) {
      control_plane_->abort_after_watchdog(
          fmt::format("an exchange with the other ranks failed: {}", error.what()));
    }
  }

  std::shared_ptr<ControlPlane> control_plane_;
  int rank_;
  std::vector<Descriptor> sockets_;  ///< By rank. This rank's own is empty.
  std::vector<float> terms_;         ///< (ranks, the size of this rank's part)
};

}  // namespace

std::shared_ptr<Transport> connect_mesh(const std::shared_ptr<ControlPlane>& control_plane,
                                        int rank, int ranks) {
  return std::make_shared<Mesh>(control_plane, rank, ranks);
}

}  // namespace kiln::distributed
