#include "distributed/handshake.h"

#include <fmt/format.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include <asio/detached.hpp>
#include <asio/ip/host_name.hpp>
#include <deque>
#include <iterator>
#include <map>
#include <sstream>
#include <thread>

#include "core/check.h"
#include "system/log.h"

namespace kiln::distributed {
namespace {

using Kind = Message::Kind;
using Nonce = std::array<uint8_t, 16>;
using Proof = std::array<uint8_t, 32>;

template <class T>
T random_value() {
  T value{};
  if (RAND_bytes(reinterpret_cast<uint8_t*>(&value), sizeof value) != 1)
    fail("the system has no random numbers");
  return value;
}

struct Hello {
  uint64_t key = 0;
  int32_t rank = 0;
  int32_t ranks = 0;
  Nonce nonce{};  ///< The caller's own challenge, for the welcome.
  Proof proof{};
};

/// The proof that goes in a hello (`kHello`), or in the welcome that answers it (`kWelcome`).
Proof prove(const std::string& secret, Kind kind, const Nonce& challenge, Hello hello) {
  hello.proof = {};
  std::string text(bytes_of_value(kind));
  text.append(bytes_of_value(challenge)).append(bytes_of_value(hello));
  Proof proof{};
  if (HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()),
           reinterpret_cast<const uint8_t*>(text.data()), text.size(), proof.data(),
           nullptr) == nullptr)
    fail("OpenSSL cannot compute an HMAC with SHA-256");
  return proof;
}

bool are_equal(const Proof& a, const Proof& b) {
  return CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

/// The side that listens. Callers are greeted side by side, so a silent one holds up no other.
class Reception {
 public:
  Reception(const Launch& launch, Listener listener, const Invitation& invitation)
      : launch_(launch), listener_(std::move(listener)), invitation_(invitation) {}

  void run(Links& links) {
    const Clock::time_point deadline = Clock::now() + duration_of(launch_.timeout);
    asio::co_spawn(*links.io, accept_callers(), asio::detached);
    links.io->restart();
    while (verdict_.status == 0 && std::ssize(joined_) < launch_.ranks - launch_.rank - 1) {
      if (links.io->run_one_until(deadline) == 0) time_out();
    }
    listener_.close();
    for (const std::shared_ptr<Socket>& caller : callers_) caller->close();
    for (auto& [rank, socket] : joined_) socket.cancel();
    links.io->run();  // Each task now fails at its next step.
    for (auto& [rank, socket] : joined_)
      asio::co_spawn(*links.io, send(socket, verdict_), asio::detached);
    links.io->restart();
    links.io->run();
    if (verdict_.status != 0) throw_for(verdict_.status, verdict_.body);
    for (auto& [rank, socket] : joined_) links.sockets.push_back(std::move(socket));
  }

 private:
  Task<> accept_callers() {
    // Those that never say hello must not use up the file descriptors, so the oldest is dropped. If
    // that was a rank, it calls again.
    constexpr std::size_t kMostCallers = 128;
    try {
      while (true) {
        Socket socket = co_await accept_from(listener_);
        if (!listener_.is_open()) co_return;
        callers_.push_back(std::make_shared<Socket>(std::move(socket)));
        asio::co_spawn(listener_.get_executor(), greet(callers_.back()),
                       [caller = callers_.back()](const std::exception_ptr&) { caller->close(); });
        if (callers_.size() <= kMostCallers) continue;
        callers_.front()->close();
        callers_.pop_front();
      }
    } catch (const std::system_error& error) {
      if (listener_.is_open())
        give_up(kFailed, fmt::format("cannot accept another rank: {}; each needs an open file for "
                                     "each other one, so try a larger ulimit -n",
                                     error.code().message()));
    }
  }

  Task<> greet(std::shared_ptr<Socket> caller) {
    const auto challenge = random_value<Nonce>();
    co_await send(*caller, message_of(Kind::kChallenge, challenge));
    const Message message = co_await receive(*caller, sizeof(Hello));
    const Hello hello = message.as<Hello>(Kind::kHello).value_or(Hello());
    if (hello.key != invitation_.key || hello.rank <= launch_.rank || hello.rank >= hello.ranks)
      co_return;
    if (!are_equal(hello.proof, prove(invitation_.secret, Kind::kHello, challenge, hello))) {
      notice_once("a process with another KILN_SECRET tried to join this run, and was refused");
      co_await send(*caller, Message(Kind::kEnd));
      co_return;
    }
    const Proof welcome = prove(invitation_.secret, Kind::kWelcome, challenge, hello);
    co_await send(*caller, message_of(Kind::kWelcome, welcome));
    if (caller->is_open()) admit(hello, std::move(*caller));
  }

  void admit(const Hello& hello, Socket socket) {
    if (hello.ranks != launch_.ranks || joined_.contains(hello.rank)) {
      joined_.emplace(0, std::move(socket));  // It is listed only so that it gets the error.
      give_up(kBadInput,
              hello.ranks == launch_.ranks
                  ? fmt::format("two processes were started as rank {}", hello.rank)
                  : fmt::format("rank {} was started as one of {} ranks, and rank 0 as one of {}",
                                hello.rank, hello.ranks, launch_.ranks));
      return;
    }
    // A rank has nothing to say until the start, so it can only have hung up. It is then forgotten,
    // so that it can be started again.
    joined_.emplace(hello.rank, std::move(socket))
        .first->second.async_wait(Socket::wait_read, [this, rank = hello.rank](std::error_code) {
          if (listener_.is_open()) joined_.erase(rank);
        });
  }

  void time_out() {
    std::vector<int> missing;
    for (int rank = launch_.rank + 1; rank < launch_.ranks; ++rank) {
      if (!joined_.contains(rank)) missing.push_back(rank);
    }
    give_up(kFailed, fmt::format("{} of {} did not turn up within {} s", format_ranks(missing),
                                 launch_.ranks, launch_.timeout));
  }

  void give_up(uint8_t status, std::string reason) {
    verdict_ = Message(Kind::kEnd, std::move(reason), status);
  }

  const Launch& launch_;
  Listener listener_;
  const Invitation& invitation_;
  std::deque<std::shared_ptr<Socket>> callers_;
  std::map<int, Socket> joined_;
  Message verdict_{Kind::kStart};  ///< What the ranks that have come are told in the end.
};

/// The caller's side. Returns whether what listens is a rank of this run.
Task<bool> introduce(Socket& socket, const Launch& launch, const Invitation& invitation,
                     std::string host) {
  co_await connect_to(socket, host, invitation.port);
  const Message first = co_await receive(socket, sizeof(Nonce));
  const std::optional<Nonce> challenge = first.as<Nonce>(Kind::kChallenge);
  if (!challenge) co_return false;
  Hello hello{invitation.key, launch.rank, launch.ranks, random_value<Nonce>()};
  hello.proof = prove(invitation.secret, Kind::kHello, *challenge, hello);
  co_await send(socket, message_of(Kind::kHello, hello));
  const Message answer = co_await receive(socket, sizeof(Proof));
  if (answer.kind == Kind::kEnd)
    reject("rank 0 has refused rank {}: their KILN_SECRET differs", launch.rank);
  co_return are_equal(answer.as<Proof>(Kind::kWelcome).value_or(Proof()),
                      prove(invitation.secret, Kind::kWelcome, *challenge, hello));
}

Socket reach(const Launch& launch, int host_rank, const std::function<Invitation()>& find,
             Links& links) {
  // An address that never answers must leave time to try the others.
  const double patience = std::min(launch.timeout, 10.0);
  const Clock::time_point deadline = Clock::now() + duration_of(launch.timeout);
  std::string last_failure = fmt::format("it left no address in {}", launch.folder.string());
  do {
    const Invitation invitation = find();
    for (const std::string& host : invitation.hosts) {
      std::string reason = "what listens there is no rank of this run";
      try {
        Socket socket(*links.io);
        if (links.run(introduce(socket, launch, invitation, host), patience)) return socket;
      } catch (const std::system_error& error) {
        reason = error.code() == asio::error::operation_aborted ? "there was no answer"
                                                                : error.code().message();
      }
      last_failure = fmt::format("{}, port {}: {}", host, invitation.port, reason);
      if (host == kLoopback) break;  // The rest are other names for this machine.
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  } while (Clock::now() < deadline);
  fail("rank {} did not reach rank {} within {} s: {}", launch.rank, host_rank, launch.timeout,
       last_failure);
}

}  // namespace

Invitation Invitation::to(const Listener& listener, std::vector<std::string> hosts) {
  return {random_value<uint64_t>(), listener.local_endpoint().port(), std::move(hosts),
          fmt::format("{:02x}", fmt::join(random_value<Nonce>(), ""))};
}

std::string Invitation::text() const {
  return fmt::format("{} {} {} {}\n", key, port, secret, fmt::join(hosts, " "));
}

Invitation Invitation::read(const std::string& line) {
  Invitation found;
  std::istringstream words(line);
  words >> found.key >> found.port >> found.secret;
  found.hosts.assign(std::istream_iterator<std::string>(words), {});
  if (!found.hosts.empty() && found.hosts[0] == asio::ip::host_name())
    found.hosts.insert(found.hosts.begin(), kLoopback);
  return found;
}

void receive_ranks(const Launch& launch, Listener listener, const Invitation& invitation,
                   Links& links) {
  Reception(launch, std::move(listener), invitation).run(links);
}

void call_rank(const Launch& launch, int host_rank, const std::function<Invitation()>& invitation,
               Links& links) {
  Socket& socket = links.sockets.emplace_back(reach(launch, host_rank, invitation, links));
  try {
    // This waits a little longer than the host does, so that the error comes from the host, which
    // knows the ranks that are missing.
    const Message verdict = links.run(receive(socket), launch.timeout + 1);
    if (verdict.kind != Kind::kStart) throw_for(verdict.status, verdict.body);
  } catch (const std::system_error&) {
    fail("rank {} lost rank {} while it waited for the other ranks", launch.rank, host_rank);
  }
}

}  // namespace kiln::distributed
