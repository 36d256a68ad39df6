#pragma once

#include <optional>
#include <string>
#include <vector>

#include "system/file.h"

namespace kiln::distributed {

inline constexpr int kMostRanks = 1 << 14;
inline constexpr double kDefaultTimeout = 300;
inline constexpr const char* kLoopback = "127.0.0.1";

/// How this process was started, and how it finds the other ranks.
struct Launch {
  enum class Way : uint8_t {
    kAddress,  ///< Rank 0 listens at `host` and `port`.
    kFolder,   ///< Rank 0 leaves its address in `folder`. It listens as `host`, if there is one.
    kMpi,      ///< Rank 0 sends its address through MPI. Without MPI, it listens at `host`.
    kFork,     ///< This process is rank 0, and starts the rest.
  };

  Way way = Way::kAddress;
  int rank = 0;
  int ranks = 1;
  std::optional<int> local_rank{};  ///< The default is its place among its machine's ranks.
  std::string host{};
  int port = 0;
  Path folder{};
  bool shares_output = false;  ///< All ranks write to the same stderr, so only one prints an error.
  double timeout = kDefaultTimeout;  ///< Seconds until a missing or stuck rank ends the run.
};

/// Reads RANK and WORLD_SIZE, or else the variables of mpirun, or else those of srun. If none is
/// set, the process is the only rank.
[[nodiscard]] Launch launch_from_environment();

/// Returns KILN_PORT, or else MASTER_PORT, or else `usual`.
[[nodiscard]] int master_port(int usual);

/// Formats ranks for a message, as "rank 2" or "ranks 1, 3".
[[nodiscard]] std::string format_ranks(const std::vector<int>& ranks);

}  // namespace kiln::distributed
