#pragma once

#include <sys/types.h>

#include "distributed/connection.h"
#include "distributed/launch.h"
#include "distributed/transport.h"

namespace kiln::distributed {

/// Ranks that have found each other.
struct Rendezvous {
  int rank = 0;
  std::vector<Connection>
      links{};  ///< Rank 0's go to ranks 1, 2 and so on; any other's one to rank 0.
  std::vector<pid_t> children{};  ///< The ranks that this process started.
  Mpi* mpi = nullptr;             ///< If they met through it.
};

/// Waits for all ranks, for at most the timeout. Launch::Way::kFork returns in each new process
/// too, so no thread or device may have been started.
[[nodiscard]] Rendezvous rendezvous(const Launch& launch);

/// "rank 2", or "ranks 1, 3".
[[nodiscard]] std::string named(const std::vector<int>& ranks);

}  // namespace kiln::distributed
