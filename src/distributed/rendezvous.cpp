#include "distributed/rendezvous.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/socket.h>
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
#include "distributed/rendezvous_server.h"
#include "system/log.h"

namespace kiln::distributed {
namespace {

using Kind = Message::Kind;

/// Where rank 0 listens.
struct Invitation {
  uint64_t key = 0;  ///< Tells this run from another that has the same port, or had it.
  int port = 0;
  std::vector<std::string> hosts{};

  static Invitation to(const Descriptor& listener) {
    std::random_device random;
    Invitation invitation{uint64_t{random()} << 32U | random(), port_of(listener),
                          machine_addresses()};
    invitation.hosts.insert(invitation.hosts.begin(), machine_name());
    return invitation;
  }

  [[nodiscard]] std::string text() const {
    return fmt::format("{} {} {}\n", key, port, fmt::join(hosts, " "));
  }

  static Invitation read(std::istream&& text) {
    Invitation invitation;
    text >> invitation.key >> invitation.port;
    invitation.hosts.assign(std::istream_iterator<std::string>(text), {});
    if (!invitation.hosts.empty() && invitation.hosts[0] == machine_name())
      invitation.hosts.insert(invitation.hosts.begin(), kLoopback);
    return invitation;
  }
};

/// Throws an Error with the reason alone.
Connection call(const Launch& launch, const Invitation& invitation, const std::string& host) {
  // An address that leads nowhere must leave time for the others.
  const Clock::time_point deadline = in_seconds(std::min(launch.timeout, 10.0));
  Connection link(connect_to(host, invitation.port, deadline));
  link.send(Hello{invitation.key, launch.rank, launch.ranks}.message());
  const std::optional<Message> answer = link.await(deadline);
  if (!answer || answer->kind != Kind::kWelcome)
    fail("what listens there is not this run's rank 0");
  return link;
}

Connection reach_rank_0(const Launch& launch, const std::function<Invitation()>& invited) {
  const Clock::time_point deadline = in_seconds(launch.timeout);
  std::string obstacle = fmt::format("it left no address in {}", launch.folder.string());
  do {
    const Invitation invitation = invited();
    for (const std::string& host : invitation.hosts) {
      try {
        return call(launch, invitation, host);
      } catch (const Error& error) {
        obstacle = fmt::format("{}, port {}: {}", host, invitation.port, error.what());
      }
      if (host == kLoopback) break;  // The rest are other names for this machine.
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  } while (Clock::now() < deadline);
  fail("rank {} did not reach rank 0 within {} s: {}", launch.rank, launch.timeout, obstacle);
}

Rendezvous join(const Launch& launch, const std::function<Invitation()>& invited) {
  Rendezvous meeting{launch.rank};
  Connection& link = meeting.links.emplace_back(reach_rank_0(launch, invited));
  // Rank 0's wait began before this one, and it knows who is missing.
  const std::optional<Message> verdict = link.await(in_seconds(launch.timeout + 1));
  if (verdict && verdict->kind == Kind::kStart) return meeting;
  if (!verdict) fail("rank {} lost rank 0 while it waited for the other ranks", launch.rank);
  throw_for(verdict->status, verdict->body);
}

Rendezvous at_address(const Launch& launch) {
  if (launch.rank > 0)
    return join(launch, [&] { return Invitation{0, launch.port, {launch.host}}; });
  return {0, receive_ranks(launch, listen_as(launch.host, launch.port), 0)};
}

Rendezvous through_folder(const Launch& launch) {
  const Path path = launch.folder / "kiln_rank_0.txt";
  // It is read anew for each try, since a killed run may have left its own.
  if (launch.rank > 0) return join(launch, [&] { return Invitation::read(std::ifstream(path)); });
  const Descriptor listener = listen_as(machine_name(), 0);
  const Invitation invitation = Invitation::to(listener);
  make_folder(launch.folder);
  write_file(path, invitation.text());
  Rendezvous meeting{0, receive_ranks(launch, listener, invitation.key)};
  std::filesystem::remove(path);
  return meeting;
}

/// Null if the module is missing or MPI is, and then dlerror says which.
decltype(&kiln_start_mpi) load_mpi() {
  Dl_info own{};
  dladdr(reinterpret_cast<void*>(&load_mpi), &own);
  const Path path = Path(own.dli_fname).replace_filename("libkiln_mpi.so");
  void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);  // MPI's own plug-ins look there.
  return module == nullptr
             ? nullptr
             : reinterpret_cast<decltype(&kiln_start_mpi)>(dlsym(module, "kiln_start_mpi"));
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
      : watch_(std::async(std::launch::async, [seconds, met = met_.get_future()] {
          if (met.wait_until(in_seconds(seconds)) == std::future_status::ready) return;
          log_error(fmt::format("not all ranks started MPI within {} s", seconds));
          _exit(kFailed);
        })) {}
  MpiDeadline(const MpiDeadline&) = delete;
  MpiDeadline& operator=(const MpiDeadline&) = delete;
  ~MpiDeadline() { met_.set_value(); }

 private:
  std::promise<void> met_;
  std::future<void> watch_;
};

Rendezvous through_mpi(const Launch& launch) {
  const auto start_mpi = load_mpi();
  if (start_mpi == nullptr && !launch.host.empty()) return at_address(launch);
  if (start_mpi == nullptr) {
    reject("this kiln has no MPI ({}); set MASTER_ADDR to rank 0's machine, or use --gpus",
           dlerror());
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
  const Invitation invitation = Invitation::read(
      std::istringstream(share_through(mpi, listener ? Invitation::to(listener).text() : "")[0]));
  deadline.reset();
  Rendezvous meeting = listener ? Rendezvous{0, receive_ranks(launch, listener, invitation.key)}
                                : join(launch, [&]() -> const Invitation& { return invitation; });
  meeting.mpi = &mpi;
  return meeting;
}

Rendezvous by_forking(const Launch& launch) {
  Rendezvous meeting;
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
      own.links.emplace_back(std::move(theirs));
      return own;
    }
    meeting.links.emplace_back(std::move(ours));
    meeting.children.push_back(child);
  }
  return meeting;
}

}  // namespace

Rendezvous rendezvous(const Launch& launch) {
  constexpr std::array kWays{at_address, through_folder, through_mpi, by_forking};
  return kWays.at(static_cast<std::size_t>(launch.way))(launch);
}

std::string named(const std::vector<int>& ranks) {
  return fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", fmt::join(ranks, ", "));
}

}  // namespace kiln::distributed
