#include "distributed/rendezvous.h"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <future>
#include <iterator>
#include <random>
#include <sstream>
#include <thread>

#include "core/check.h"
#include "distributed/handshake.h"
#include "distributed/rendezvous_server.h"
#include "system/environment.h"
#include "system/log.h"
#include "system/module.h"

namespace kiln::distributed {
namespace {

using Kind = Message::Kind;

std::string users_secret() { return environment("KILN_SECRET").value_or(""); }

/// Where rank 0 listens, and the secret that lets a rank in.
struct RootAddress {
  uint64_t key = 0;  ///< See `Hello`.
  int port = 0;
  std::vector<std::string> hosts{};
  std::string secret{};

  /// With a new secret, for a launcher that can hand this to the other ranks.
  static RootAddress of(const Descriptor& listener) {
    std::random_device random;
    RootAddress address{uint64_t{random()} << 32U | random(), port_of(listener),
                        machine_addresses(), fmt::format("{:02x}", fmt::join(random_nonce(), ""))};
    address.hosts.insert(address.hosts.begin(), machine_name());
    return address;
  }

  [[nodiscard]] std::string text() const {
    return fmt::format("{} {} {} {}\n", key, port, secret, fmt::join(hosts, " "));
  }

  static RootAddress read(std::istream&& text) {
    RootAddress address;
    text >> address.key >> address.port >> address.secret;
    address.hosts.assign(std::istream_iterator<std::string>(text), {});
    if (!address.hosts.empty() && address.hosts[0] == machine_name())
      address.hosts.insert(address.hosts.begin(), kLoopback);
    return address;
  }
};

/// Connects to rank 0 at one of its addresses. If that fails, the caller adds the address to the
/// message of the Error.
Connection connect_to_root(const Launch& launch, const RootAddress& address,
                           const std::string& host) {
  // An address that never answers must leave time to try the others.
  const Clock::time_point deadline = in_seconds(std::min(launch.timeout, 10.0));
  Connection connection(connect_to(host, address.port, deadline));
  const auto next = [&] { return connection.await(deadline).value_or(Message()); };
  constexpr const char* kStranger = "what listens there is not this run's rank 0";
  const std::optional<Nonce> challenge = next().as<Nonce>(Kind::kChallenge);
  if (!challenge) fail(kStranger);
  const JobSecret secret(address.secret);
  Hello hello{address.key, launch.rank, launch.ranks, random_nonce()};
  hello.proof = secret.prove(Kind::kHello, *challenge, hello);
  connection.send(message_of(Kind::kHello, hello));
  const Message answer = next();
  if (answer.kind == Kind::kEnd)
    reject("rank 0 has refused rank {}: their KILN_SECRET differs", launch.rank);
  const std::optional<Proof> proof = answer.as<Proof>(Kind::kWelcome);
  if (!proof || !secret.accepts(*proof, Kind::kWelcome, *challenge, hello)) fail(kStranger);
  return connection;
}

Connection retry_connecting_to_root(const Launch& launch,
                                    const std::function<RootAddress()>& find_address) {
  const Clock::time_point deadline = in_seconds(launch.timeout);
  std::string last_failure = fmt::format("it left no address in {}", launch.folder.string());
  do {
    const RootAddress address = find_address();
    for (const std::string& host : address.hosts) {
      try {
        return connect_to_root(launch, address, host);
      } catch (const InputError&) {
        throw;
      } catch (const Error& error) {
        last_failure = fmt::format("{}, port {}: {}", host, address.port, error.what());
      }
      if (host == kLoopback) break;  // The rest are other names for this machine.
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  } while (Clock::now() < deadline);
  fail("rank {} did not reach rank 0 within {} s: {}", launch.rank, launch.timeout, last_failure);
}

Rendezvous join(const Launch& launch, const std::function<RootAddress()>& find_address) {
  Rendezvous joined{launch.rank};
  Connection& connection =
      joined.connections.emplace_back(retry_connecting_to_root(launch, find_address));
  // This waits a little longer than rank 0 does, so that the error comes from rank 0, which knows
  // the ranks that are missing.
  const std::optional<Message> reply = connection.await(in_seconds(launch.timeout + 1));
  if (reply && reply->kind == Kind::kStart) return joined;
  if (!reply) fail("rank {} lost rank 0 while it waited for the other ranks", launch.rank);
  throw_for(reply->status, reply->body);
}

/// srun, torchrun and plain variables give ranks no private channel, so the user brings the secret.
Rendezvous at_address(const Launch& launch) {
  const std::string secret = users_secret();
  if (secret.empty() && !is_loopback(launch.host)) {
    reject(
        "the ranks meet at {}, where any machine could join them; give all ranks the same "
        "KILN_SECRET, such as the output of `openssl rand -hex 16`",
        launch.host);
  }
  if (launch.rank > 0)
    return join(launch, [&] { return RootAddress{0, launch.port, {launch.host}, secret}; });
  return {0, receive_ranks(launch, listen_as(launch.host, launch.port), 0, JobSecret(secret))};
}

/// Others may share the folder, so only the owner may read the file, from the moment that it
/// exists.
void write_private_file(const Path& path, std::string_view bytes) {
  struct Umask {
    mode_t before = umask(S_IRWXG | S_IRWXO);
    ~Umask() { umask(before); }
  } const restore;
  write_file(path, bytes);
}

/// The secret is the one in the file, followed by KILN_SECRET.
Rendezvous through_folder(const Launch& launch) {
  const Path path = launch.folder / "kiln_rank_0.txt";
  if (launch.rank > 0) {
    // The file is read again for each try, since at first it may be one that a killed run left
    // behind.
    return join(launch, [&] {
      RootAddress address = RootAddress::read(std::ifstream(path));
      address.secret += users_secret();
      return address;
    });
  }
  const Descriptor listener = listen_as(launch.host, 0);
  const RootAddress address = RootAddress::of(listener);
  make_folder(launch.folder);
  write_private_file(path, address.text());
  Rendezvous joined{
      0, receive_ranks(launch, listener, address.key, JobSecret(address.secret + users_secret()))};
  std::filesystem::remove(path);
  return joined;
}

std::vector<std::string> share_through(Mpi& mpi, std::string text) {
  constexpr int kBytes = 1024;
  text.resize(kBytes - 1);
  std::vector<std::array<char, kBytes>> all(mpi.ranks());
  mpi.all_gather(text.c_str(), all[0].data(), std::vector(all.size(), kBytes));
  std::vector<std::string> texts(all.size());
  std::transform(all.begin(), all.end(), texts.begin(), [](const auto& one) { return one.data(); });
  return texts;
}

/// Ends the process unless it is destroyed in time. MPI's own calls would wait for ever.
class MpiDeadline {
 public:
  explicit MpiDeadline(double seconds)
      : timer_(std::async(std::launch::async, [seconds, finished = finished_.get_future()] {
          if (finished.wait_until(in_seconds(seconds)) == std::future_status::ready) return;
          log_error(fmt::format("not all ranks started MPI within {} s", seconds));
          _exit(kFailed);
        })) {}
  MpiDeadline(const MpiDeadline&) = delete;
  MpiDeadline& operator=(const MpiDeadline&) = delete;
  ~MpiDeadline() { finished_.set_value(); }

 private:
  std::promise<void> finished_;
  std::future<void> timer_;
};

Rendezvous through_mpi(const Launch& launch) {
  const Module module("mpi", Module::Symbols::kGlobal);
  const auto start_mpi = module.entry_point<decltype(kiln_mpi_module)>();
  if (start_mpi == nullptr && !launch.host.empty()) return at_address(launch);
  if (start_mpi == nullptr) {
    reject("this kiln has no MPI ({}); set MASTER_ADDR to rank 0's machine, or use --gpus",
           module.error());
  }
  std::optional<MpiDeadline> deadline(launch.timeout);
  Mpi& mpi = *start_mpi();
  if (mpi.ranks() != launch.ranks) {
    reject("mpirun started {} ranks, but MPI counts {}: kiln was built with another MPI",
           launch.ranks, mpi.ranks());
  }
  const std::vector<std::string> machines = share_through(mpi, machine_name());
  const bool all_here = std::count(machines.begin(), machines.end(), machines[0]) == launch.ranks;
  const Descriptor listener =
      launch.rank == 0 ? listen_as(all_here ? kLoopback : machines[0], 0) : Descriptor(-1);
  const RootAddress address = RootAddress::read(
      std::istringstream(share_through(mpi, listener ? RootAddress::of(listener).text() : "")[0]));
  deadline.reset();
  Rendezvous joined =
      listener
          ? Rendezvous{0, receive_ranks(launch, listener, address.key, JobSecret(address.secret))}
          : join(launch, [&]() -> const RootAddress& { return address; });
  joined.mpi = &mpi;
  return joined;
}

Rendezvous by_forking(const Launch& launch) {
  Rendezvous joined;
  const pid_t parent = getpid();
  for (int rank = 1; rank < launch.ranks; ++rank) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()) != 0)
      fail("cannot start rank {}: {}", rank, last_error());
    Descriptor ours(ends[0]);
    Descriptor theirs(ends[1]);
    const pid_t child = fork();
    if (child < 0) fail("cannot start rank {}: {}", rank, last_error());
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);  // Even a rank that is stopped must not outlive rank 0.
      if (getppid() != parent) _exit(kFailed);
      Rendezvous own{rank};
      own.connections.emplace_back(std::move(theirs));
      return own;
    }
    joined.connections.emplace_back(std::move(ours));
    joined.children.push_back(child);
  }
  return joined;
}

}  // namespace

Rendezvous rendezvous(const Launch& launch) {
  constexpr std::array kWays{at_address, through_folder, through_mpi, by_forking};
  return kWays.at(static_cast<std::size_t>(launch.way))(launch);
}

std::string format_ranks(const std::vector<int>& ranks) {
  return fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", fmt::join(ranks, ", "));
}

}  // namespace kiln::distributed
