#pragma once

#include <sys/types.h>

#include "distributed/connection.h"
#include "distributed/launch.h"
#include "distributed/transport.h"

namespace kiln::distributed {

/// What a rank has once all ranks have found each other.
struct Rendezvous {
  int rank = 0;
  /// Rank 0 has one to each of ranks 1, 2 and so on. Every other rank has just one, to rank 0.
  std::vector<Connection> connections{};
  std::vector<pid_t> children{};  ///< The ranks that this process started.
  Mpi* mpi = nullptr;             ///< Null unless the rendezvous went through MPI.
};

/// Waits for all ranks, for at most the timeout. Launch::Way::kFork returns in each new process
/// too, so the caller must not have started a thread or opened a device.
[[nodiscard]] Rendezvous rendezvous(const Launch& launch);

/// Formats ranks for a message, as "rank 2" or "ranks 1, 3".
[[nodiscard]] std::string format_ranks(const std::vector<int>& ranks);

}  // namespace kiln::distributed
