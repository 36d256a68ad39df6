#include "distributed/rendezvous.h"

#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <asio/ip/host_name.hpp>
#include <csignal>
#include <fstream>
#include <future>

#include "core/check.h"
#include "distributed/handshake.h"
#include "system/environment.h"
#include "system/log.h"
#include "system/module.h"

namespace kiln::distributed {
namespace {

std::string users_secret() { return environment("KILN_SECRET").value_or(""); }

/// Only rank 0 needs its listener to be open.
void meet(Rendezvous& own, Listener listener, const Invitation& invitation) {
  own.launch.rank == 0
      ? receive_ranks(own.launch, std::move(listener), invitation, own.links)
      : call_rank(own.launch, 0, [&]() -> const Invitation& { return invitation; }, own.links);
}

Listener roots_listener(const Rendezvous& own, const std::string& host, int port) {
  return own.launch.rank == 0 ? listen_as(*own.links.io, host, port) : Listener(*own.links.io);
}

/// srun, torchrun and plain variables give ranks no private channel, so the user brings the secret.
void at_address(Rendezvous& own) {
  const Launch& launch = own.launch;
  const std::string secret = users_secret();
  if (secret.empty() && !is_loopback(launch.host)) {
    reject(
        "the ranks meet at {}, where any machine could join them; give all ranks the same "
        "KILN_SECRET, such as the output of `openssl rand -hex 16`",
        launch.host);
  }
  meet(own, roots_listener(own, launch.host, launch.port), {0, launch.port, {launch.host}, secret});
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
void through_folder(Rendezvous& own) {
  const Launch& launch = own.launch;
  const Path path = launch.folder / "kiln_rank_0.txt";
  // The file is read again for each try, since at first it may be one that a killed run left.
  const auto from_file = [&] {
    std::string line;
    std::getline(std::ifstream(path), line);
    Invitation invitation = Invitation::read(line);
    invitation.secret += users_secret();
    return invitation;
  };
  if (launch.rank > 0) {
    call_rank(launch, 0, from_file, own.links);
    return;
  }
  Listener listener = roots_listener(own, launch.host, 0);
  make_folder(launch.folder);
  write_private_file(path, Invitation::to(listener, machine_addresses()).text());
  meet(own, std::move(listener), from_file());
  std::filesystem::remove(path);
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
          if (finished.wait_for(duration_of(seconds)) == std::future_status::ready) return;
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

void through_mpi(Rendezvous& own) {
  const Launch& launch = own.launch;
  const Module module("mpi", Module::Symbols::kGlobal);
  const auto start_mpi = module.entry_point<decltype(kiln_mpi_module)>();
  if (start_mpi == nullptr && launch.host.empty()) {
    reject("this kiln has no MPI ({}); set MASTER_ADDR to rank 0's machine, or use --gpus",
           module.error());
  }
  if (start_mpi == nullptr) {
    at_address(own);
    return;
  }
  std::optional<MpiDeadline> deadline(launch.timeout);
  Mpi& mpi = *(own.mpi = start_mpi());
  if (mpi.ranks() != launch.ranks) {
    reject("mpirun started {} ranks, but MPI counts {}: kiln was built with another MPI",
           launch.ranks, mpi.ranks());
  }
  const std::vector<std::string> machines = share_through(mpi, asio::ip::host_name());
  const bool all_here = std::count(machines.begin(), machines.end(), machines[0]) == launch.ranks;
  Listener listener = roots_listener(own, all_here ? kLoopback : machines[0], 0);
  const std::string line = share_through(
      mpi, launch.rank == 0 ? Invitation::to(listener, machine_addresses()).text() : "")[0];
  deadline.reset();
  meet(own, std::move(listener), Invitation::read(line));
}

void by_forking(Rendezvous& own) {
  asio::io_context& io = *own.links.io;
  Listener listener = roots_listener(own, kLoopback, 0);
  const Invitation invitation = Invitation::to(listener, {kLoopback});
  const pid_t parent = getpid();
  for (int rank = 1; rank < own.launch.ranks && own.launch.rank == 0; ++rank) {
    io.notify_fork(asio::io_context::fork_prepare);
    const pid_t child = fork();
    if (child < 0) fail("cannot start rank {}: {}", rank, last_error());
    io.notify_fork(child == 0 ? asio::io_context::fork_child : asio::io_context::fork_parent);
    own.children.push_back(child);
    if (child > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);  // Even a rank that is stopped must not outlive rank 0.
    if (getppid() != parent) _exit(kFailed);
    own.launch.rank = rank;
    own.children.clear();
    listener.close();
  }
  meet(own, std::move(listener), invitation);
}

}  // namespace

Rendezvous rendezvous(const Launch& launch) {
  constexpr std::array kWays{at_address, through_folder, through_mpi, by_forking};
  Rendezvous own{launch};
  kWays.at(static_cast<std::size_t>(launch.way))(own);
  return own;
}

}  // namespace kiln::distributed
