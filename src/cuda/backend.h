#pragma once

// The CUDA back end, as the rest of kiln sees it. Its code is in a module, which loader.cpp loads
// when a GPU is first wanted.

#include <optional>
#include <string>

#include "ops/backend.h"
#include "ops/communicator.h"

namespace kiln::distributed {
class ProcessGroup;
}  // namespace kiln::distributed

namespace kiln::cuda {

struct Options {
  bool cudnn = true;
  /// Matmul choices to follow, from an earlier run. Empty uses those in the user's cache.
  std::string tuning_file{};
  /// Pass over a file that is missing, or is for another card or library, instead of rejecting it.
  bool tuning_is_optional = false;
};

/// Nothing if a usable GPU is there. Otherwise the reason, and the cure if there is one.
[[nodiscard]] std::optional<std::string> why_unavailable();

/// Whether this machine has a card that kiln could use, once `why_unavailable` is cured.
[[nodiscard]] bool has_idle_card();

/// The current device's load, clocks, power and temperature, on one line.
[[nodiscard]] std::string describe_load();

/// On the current CUDA device. Throws an InputError that says why if there is none.
[[nodiscard]] std::unique_ptr<Backend> make_backend(const Options& options = {});

/// Makes a rank's GPU the current device. It takes the local rank modulo the number of visible
/// GPUs, so a launcher may show each rank all of them or only its own.
void choose_gpu(int local_rank);

/// Connects the ranks' GPUs through NCCL. All ranks must call it, each with a back end on its
/// current device. A graph that has captured the communicator's work must be destroyed before the
/// communicator.
[[nodiscard]] std::shared_ptr<Communicator> make_communicator(
    const std::shared_ptr<Backend>& backend, const distributed::ProcessGroup& group);

}  // namespace kiln::cuda
