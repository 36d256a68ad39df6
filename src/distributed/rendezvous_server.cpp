#include "distributed/rendezvous_server.h"

#include <list>
#include <map>

#include "core/check.h"
#include "distributed/rendezvous.h"
#include "system/log.h"

namespace kiln::distributed {
namespace {

using Kind = Message::Kind;

class RendezvousServer {
 public:
  RendezvousServer(const Launch& launch, const Descriptor& listener, uint64_t key, JobSecret secret)
      : launch_(launch), listener_(listener), key_(key), secret_(std::move(secret)) {}

  std::vector<Connection> run() {
    const Clock::time_point deadline = in_seconds(launch_.timeout);
    while (std::ssize(joined_) < launch_.ranks - 1) {
      if (Clock::now() >= deadline) {
        give_up(kFailed, fmt::format("{} of {} did not turn up within {} s",
                                     format_ranks(missing()), launch_.ranks, launch_.timeout));
      }
      wait(deadline);
      // A rank that has disconnected is forgotten, so that it can be started again.
      // So is one that sends anything, since it has nothing to say until the start.
      for (auto& [rank, connection] : joined_) {
        if (connection.transfer()) connection = Connection(Descriptor(-1));
      }
      std::erase_if(joined_, [](const auto& entry) { return entry.second.is_closed(); });
      accept_client();
      for (Client& client : clients_) read_hello(client);
      clients_.remove_if([](const Client& client) { return client.connection.is_closed(); });
    }
    std::vector<Connection> connections;
    for (auto& [rank, connection] : joined_)
      connections.emplace_back(std::move(connection)).send({Kind::kStart});
    return connections;
  }

 private:
  /// A connection that has not sent its `Hello` yet.
  struct Client {
    Connection connection;
    Nonce challenge = random_nonce();
  };

  void wait(Clock::time_point deadline) const {
    std::vector<pollfd> sockets{{listener_.get(), POLLIN, 0}};
    for (const Client& client : clients_) sockets.push_back(client.connection.events());
    for (const auto& [rank, connection] : joined_) sockets.push_back(connection.events());
    wait_for(sockets, deadline);
  }

  void accept_client() {
    // Connections that never say hello must not use up the file descriptors, so the oldest is
    // dropped. If that was a rank, it connects again.
    constexpr std::size_t kMostClients = 128;
    if (Descriptor socket = accept_from(listener_)) {
      clients_.push_back({Connection(std::move(socket))});
      clients_.back().connection.send(message_of(Kind::kChallenge, clients_.back().challenge));
    }
    if (clients_.size() > kMostClients) clients_.pop_front();
  }

  void read_hello(Client& client) {
    client.connection.transfer();
    const std::optional<Message> message = client.connection.take(sizeof(Hello));
    if (!message) return;
    Connection connection = std::exchange(client.connection, Connection(Descriptor(-1)));
    const std::optional<Hello> hello = hello_in(*message, key_);
    if (!hello) return;
    if (!secret_.accepts(hello->proof, Kind::kHello, client.challenge, *hello)) {
      notice_once("a process with another KILN_SECRET tried to join this run, and was refused");
      connection.send({Kind::kEnd, kBadInput});
      return;
    }
    connection.send(
        message_of(Kind::kWelcome, secret_.prove(Kind::kWelcome, client.challenge, *hello)));
    admit(*hello, std::move(connection));
  }

  void admit(const Hello& hello, Connection connection) {
    if (hello.ranks == launch_.ranks && !joined_.contains(hello.rank)) {
      joined_.emplace(hello.rank, std::move(connection));
      return;
    }
    joined_.emplace(0, std::move(connection));  // It is listed only so that it gets the error.
    give_up(kBadInput, hello.ranks == launch_.ranks
                           ? fmt::format("two processes were started as rank {}", hello.rank)
                           : fmt::format("rank {} was started as one of {} ranks, and rank 0 as "
                                         "one of {}",
                                         hello.rank, hello.ranks, launch_.ranks));
  }

  [[nodiscard]] std::vector<int> missing() const {
    std::vector<int> ranks;
    for (int rank = 1; rank < launch_.ranks; ++rank) {
      if (!joined_.contains(rank)) ranks.push_back(rank);
    }
    return ranks;
  }

  [[noreturn]] void give_up(uint8_t status, const std::string& reason) {
    for (auto& [rank, connection] : joined_) connection.send({Kind::kEnd, status, reason});
    throw_for(status, reason);
  }

  const Launch& launch_;
  const Descriptor& listener_;
  uint64_t key_;
  JobSecret secret_;
  std::list<Client> clients_;
  std::map<int, Connection> joined_;
};

}  // namespace

std::vector<Connection> receive_ranks(const Launch& launch, const Descriptor& listener,
                                      uint64_t key, const JobSecret& secret) {
  return RendezvousServer(launch, listener, key, secret).run();
}

}  // namespace kiln::distributed
