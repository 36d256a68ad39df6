#include "distributed/mesh.h"

#include <algorithm>
#include <asio/read.hpp>
#include <asio/write.hpp>

#include "core/check.h"
#include "core/parse.h"
#include "distributed/handshake.h"

namespace kiln::distributed {
namespace {

/// Gives each rank all ranks' lines, in their order, by way of rank 0.
Task<std::string> share_lines(std::vector<Socket>& sockets, bool is_root, std::string own) {
  if (!is_root) {
    co_await send(sockets[0], Message(Message::Kind::kAddresses, own));
    own.clear();
  }
  for (Socket& socket : sockets) {
    const Message message = co_await receive(socket);
    own += message.body;
  }
  for (std::size_t i = 0; is_root && i < sockets.size(); ++i)
    co_await send(sockets[i], Message(Message::Kind::kAddresses, own));
  co_return own;
}

class Mesh final : public Transport {
 public:
  Mesh(Links links, int rank, std::shared_ptr<ControlPlane> control_plane)
      : control_plane_(std::move(control_plane)), links_(std::move(links)), rank_(rank) {}

  /// Each rank gets all terms of its own part, and adds them in the order of the ranks, so the sum
  /// has the same bits whichever terms arrive first.
  void reduce_scatter(const float* whole, float* own, const std::vector<int>& counts) override {
    const std::size_t count = counts[rank_];
    terms_.resize(count * counts.size());
    for (std::size_t peer = 0; peer < counts.size(); whole += counts[peer++])
      start(peer, asio::buffer(whole, counts[peer] * sizeof(float)),
            asio::buffer(terms_.data() + peer * count, count * sizeof(float)));
    finish();
    std::fill_n(own, count, 0.0F);
    for (std::size_t peer = 0; peer < counts.size(); ++peer)
      std::transform(own, own + count, terms_.data() + peer * count, own, std::plus());
  }

  void all_gather(const char* own, char* whole, const std::vector<int>& counts) override {
    for (std::size_t peer = 0; peer < counts.size(); whole += counts[peer++])
      start(peer, asio::buffer(own, counts[rank_]), asio::buffer(whole, counts[peer]));
    finish();
  }

 private:
  /// What this rank sends to itself is copied, and may already be in place.
  void start(std::size_t peer, asio::const_buffer out, asio::mutable_buffer in) {
    if (peer == rank_) {
      if (in.size() > 0) std::memmove(in.data(), out.data(), in.size());
      return;
    }
    const auto check = [this, peer](std::error_code error, std::size_t /*bytes*/) {
      if (error)
        control_plane_->abort_after_watchdog(
            fmt::format("an exchange with rank {} failed: {}", peer, error.message()));
    };
    asio::async_write(links_.sockets[peer], out, check);
    asio::async_read(links_.sockets[peer], in, check);
  }

  /// The watchdog tells a hang from a slow rank, so this never gives up.
  void finish() const {
    links_.io->restart();
    links_.io->run();
  }

  std::shared_ptr<ControlPlane> control_plane_;
  Links links_;
  std::size_t rank_;
  std::vector<float> terms_;  ///< (ranks, the size of this rank's part)
};

}  // namespace

Links connect_mesh(Rendezvous& joined) try {
  const Launch& launch = joined.launch;
  const auto share = [&](const std::string& line) {
    return joined.links.run(share_lines(joined.links.sockets, launch.rank == 0, line),
                            launch.timeout);
  };
  std::string host;
  for (const Socket& socket : joined.links.sockets) {
    if (host.empty() || is_loopback(host)) host = own_address(socket);
  }
  // A rank that reached rank 0 over loopback is on its machine, and so has its address too.
  const std::string roots = share(launch.rank == 0 ? host : "");
  if (is_loopback(host)) host = roots;

  Links mesh;
  Listener listener = listen_as(*mesh.io, host, 0);
  const Invitation own = Invitation::to(listener, {host});
  const std::string all = share(own.text());
  std::string_view lines = all;
  for (int lower = 0; lower < launch.rank; ++lower) {
    const std::string line(take_line(lines));
    call_rank(launch, lower, [&] { return Invitation::read(line); }, mesh);
  }
  mesh.sockets.emplace_back(*mesh.io);
  receive_ranks(launch, std::move(listener), own, mesh);
  return mesh;
} catch (const std::system_error& error) {
  fail("a rank was lost while the ranks connected to each other: {}", error.code().message());
}

std::shared_ptr<Transport> mesh_transport(Links mesh, int rank,
                                          std::shared_ptr<ControlPlane> control_plane) {
  return std::make_shared<Mesh>(std::move(mesh), rank, std::move(control_plane));
}

}  // namespace kiln::distributed
