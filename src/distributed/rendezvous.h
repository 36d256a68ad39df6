#pragma once

#include <sys/types.h>

#include "distributed/network.h"
#include "distributed/transport.h"

namespace kiln::distributed {

/// What a rank has once all ranks have found rank 0.
struct Rendezvous {
  Launch launch;  ///< With this process's own rank.
  /// Rank 0 has a socket to each of ranks 1, 2 and so on. Every other rank has one, to rank 0.
  Links links{};
  std::vector<pid_t> children{};  ///< The ranks that this process started.
  Mpi* mpi = nullptr;             ///< Null unless the rendezvous went through MPI.
};

/// Waits for all ranks, for at most the timeout. Launch::Way::kFork returns in each new process
/// too, so the caller must not have started a thread or opened a device.
[[nodiscard]] Rendezvous rendezvous(const Launch& launch);

}  // namespace kiln::distributed
