#pragma once

#include <optional>
#include <string>

#include "system/file.h"

namespace kiln::distributed {

inline constexpr int kMostRanks = 1 << 14;
inline constexpr double kDefaultTimeout = 300;

/// How this process was started, and how it finds the other ranks.
struct Launch {
  enum class Way : uint8_t {
    kAddress,  ///< Rank 0 listens at `host` and `port`.
    kFolder,   ///< Rank 0 leaves its address in `folder`.
    kMpi,      ///< It sends its address through MPI, or else listens at `host`.
    kFork,     ///< This process is rank 0, and starts the rest.
  };

  Way way = Way::kAddress;
  int rank = 0;
  int ranks = 1;
  std::optional<int> local_rank{};  ///< By default, its place among the ranks on its machine.
  std::string host{};
  int port = 0;
  Path folder{};
  bool shares_output = false;  ///< All ranks' messages go to one place, so one error is enough.
  double timeout = kDefaultTimeout;  ///< Seconds; docs/distributed.md says for what.
};

/// From RANK and WORLD_SIZE, mpirun or srun, whichever of them comes first. Without any, one rank.
[[nodiscard]] Launch launch_from_environment();

/// MASTER_PORT, or else `usual`.
[[nodiscard]] int master_port(int usual);

}  // namespace kiln::distributed
