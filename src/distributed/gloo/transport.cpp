// The only file that sees Gloo.

#include <gloo/allgatherv.h>
#include <gloo/alltoallv.h>
#include <gloo/transport/tcp/device.h>

#include <algorithm>

#include "core/check.h"
#include "distributed/gloo.h"
#include "distributed/handshake.h"

namespace kiln::distributed {
namespace {

/// Gloo's connections to all other ranks. The addresses travel over the control plane, which only
/// the job's own ranks have joined.
class Mesh final : public gloo::Context {
 public:
  Mesh(int own_rank, int ranks) : Context(own_rank, ranks) {
    // The watchdog tells a hang from a slow rank, so Gloo itself must never give up.
    setTimeout(std::chrono::days(20));
  }

  void connect(ControlPlane& control_plane) {
    gloo::transport::tcp::attr where;
    where.hostname = control_plane.reachable_address();
    device_ = gloo::transport::tcp::CreateDevice(where);
    transportContext_ = device_->createContext(rank, size);
    transportContext_->setTimeout(getTimeout());
    std::vector<std::string> addresses(size);
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      const std::vector<char> bytes = transportContext_->createPair(peer)->address().bytes();
      addresses[peer].assign(bytes.begin(), bytes.end());
    }
    addresses = control_plane.exchange(addresses);
    const Waiting waiting;
    for (int peer = 0; peer < size; ++peer) {
      if (peer != rank) getPair(peer)->connect({addresses[peer].begin(), addresses[peer].end()});
    }
  }
};

class GlooTransport final : public Transport {
 public:
  GlooTransport(std::shared_ptr<ControlPlane> control_plane, int rank, int ranks)
      : control_plane_(std::move(control_plane)), mesh_(std::make_shared<Mesh>(rank, ranks)) {
    or_abort([&] {
      mesh_->connect(*control_plane_);
      check_peers();
    });
  }

  /// Each rank gets all terms of its own part, and adds them in the order of the ranks. So the bits
  /// do not depend on Gloo's choice of algorithm.
  void reduce_scatter(const float* whole, float* own, const std::vector<int>& counts) override {
    const std::size_t count = counts[mesh_->rank];
    terms_.resize(std::max<std::size_t>(count * counts.size(), 1));
    or_abort([&] { all_to_all(whole, {counts.begin(), counts.end()}, terms_.data(), count); });
    std::fill_n(own, count, 0.0F);
    for (std::size_t peer = 0; peer < counts.size(); ++peer)
      std::transform(own, own + count, &terms_[peer * count], own, std::plus());
  }

  void all_gather(const char* own, char* whole, const std::vector<int>& counts) override {
    or_abort([&] {
      gloo::AllgathervOptions options(mesh_);
      // Gloo only reads an input, but does not say so in its types.
      options.setInput(const_cast<char*>(own), counts[mesh_->rank]);
      options.setOutput(whole, {counts.begin(), counts.end()});
      gloo::allgatherv(options);
    });
  }

 private:
  template <class T>
  void all_to_all(const T* sent, const std::vector<int64_t>& counts, T* received,
                  std::size_t count_from_each) const {
    gloo::AlltoallvOptions options(mesh_);
    options.setInput(const_cast<T*>(sent), counts);
    options.setOutput(received, std::vector(counts.size(), static_cast<int64_t>(count_from_each)));
    gloo::alltoallv(options);
  }

  /// Gloo takes any caller for the rank that it expects. So each rank sends each other one a random
  /// number both through Gloo and through the control plane, and the two must agree.
  void check_peers() const {
    std::vector<Nonce> sent(mesh_->size);
    std::vector<Nonce> received(mesh_->size);
    std::vector<std::string> announced;
    announced.reserve(sent.size());
    for (Nonce& nonce : sent) announced.emplace_back(bytes_of_value(nonce = random_nonce()));
    announced = control_plane_->exchange(announced);
    const Waiting waiting;
    all_to_all(sent.data(), std::vector<int64_t>(sent.size(), 1), received.data(), 1);
    for (int peer = 0; peer < mesh_->size; ++peer) {
      if (bytes_of_value(received[peer]) != announced[peer])
        fail("a stranger has connected in the place of rank {}", peer);
    }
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
  std::shared_ptr<Mesh> mesh_;
  std::vector<float> terms_;
};

}  // namespace

void require_gloo() {}

std::shared_ptr<Transport> connect_with_gloo(const std::shared_ptr<ControlPlane>& control_plane,
                                             int rank, const Launch& launch) {
  return std::make_shared<GlooTransport>(control_plane, rank, launch.ranks);
}

}  // namespace kiln::distributed
