#pragma once

#include "distributed/process_group.h"
#include "ops/backend.h"
#include "ops/communicator.h"

namespace kiln::cuda {

/// Connects the ranks' GPUs through NCCL. All ranks must call it, each with a back end on its
/// current device. A graph that has captured the communicator's work must be destroyed before the
/// communicator.
[[nodiscard]] std::shared_ptr<Communicator> make_communicator(
    const std::shared_ptr<Backend>& backend, const distributed::ProcessGroup& group);

/// Makes a rank's GPU the current device. It takes the local rank modulo the number of visible
/// GPUs, so a launcher may show each rank all of them or only its own.
void choose_gpu(int local_rank);

}  // namespace kiln::cuda
