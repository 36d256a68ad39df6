#include "distributed/rendezvous_server.h"

#include <list>
#include <map>

#include "core/check.h"
#include "distributed/rendezvous.h"
#include "system/log.h"

namespace kiln::distributed {
namespace {

using Kind = Message::Kind;

class Reception {
 public:
  Reception(const Launch& launch, const Descriptor& listener, uint64_t key)
      : launch_(launch), listener_(listener), key_(key) {}

  std::vector<Connection> run() {
    const Clock::time_point deadline = in_seconds(launch_.timeout);
    while (std::ssize(joined_) < launch_.ranks - 1) {
      if (Clock::now() >= deadline) {
        give_up(kFailed, fmt::format("{} of {} did not turn up within {} s", named(missing()),
                                     launch_.ranks, launch_.timeout));
      }
      wait(deadline);
      // A rank that has gone may be started again.
      for (auto& [rank, link] : joined_) link.pump();
      std::erase_if(joined_, [](const auto& entry) { return entry.second.is_closed(); });
      admit_caller();
      for (Connection& caller : callers_) hear(caller);
      callers_.remove_if([](const Connection& caller) { return caller.is_closed(); });
    }
    std::vector<Connection> links;
    for (auto& [rank, link] : joined_) links.emplace_back(std::move(link)).send({Kind::kStart});
    return links;
  }

 private:
  void wait(Clock::time_point deadline) const {
    std::vector<pollfd> sockets{{listener_.get(), POLLIN, 0}};
    for (const Connection& caller : callers_) sockets.push_back(caller.events());
    for (const auto& [rank, link] : joined_) sockets.push_back(link.events());
    wait_for(sockets, deadline);
  }

  void admit_caller() {
    // Strangers that say nothing must not use up the open files. A rank that is pushed out calls
    // again.
    constexpr std::size_t kMostCallers = 128;
    if (Descriptor socket = accept_from(listener_)) callers_.emplace_back(std::move(socket));
    if (callers_.size() > kMostCallers) callers_.pop_front();
  }

  void hear(Connection& caller) {
    caller.pump();
    const std::optional<Message> message = caller.take(sizeof(Hello));
    if (!message) return;
    Connection link = std::exchange(caller, Connection(Descriptor(-1)));
    if (message->kind != Kind::kHello || message->body.size() != sizeof(Hello)) return;
    Hello hello;
    std::memcpy(static_cast<void*>(&hello), message->body.data(), sizeof hello);
    if (hello.key != key_ || hello.rank < 1 || hello.rank >= hello.ranks) return;
    link.send({Kind::kWelcome});
    if (hello.ranks == launch_.ranks && !joined_.contains(hello.rank)) {
      joined_.emplace(hello.rank, std::move(link));
      return;
    }
    joined_.emplace(0, std::move(link));  // Only to be told.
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
    for (auto& [rank, link] : joined_) link.send({Kind::kEnd, status, reason});
    throw_for(status, reason);
  }

  const Launch& launch_;
  const Descriptor& listener_;
  uint64_t key_;
  std::list<Connection> callers_;  ///< Those that have not said who they are.
  std::map<int, Connection> joined_;
};

}  // namespace

std::vector<Connection> receive_ranks(const Launch& launch, const Descriptor& listener,
                                      uint64_t key) {
  return Reception(launch, listener, key).run();
}

}  // namespace kiln::distributed
