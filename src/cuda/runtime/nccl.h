#pragma once

#include "distributed/process_group.h"
#include "ops/backend.h"
#include "ops/communicator.h"

namespace kiln::cuda {

/// Joins the ranks' GPUs. All ranks call it, each with a back end on its current device. A graph
/// that has recorded its work must be destroyed before it is.
[[nodiscard]] std::shared_ptr<Communicator> make_communicator(
    const std::shared_ptr<Backend>& backend, const distributed::ProcessGroup& group);

/// Makes a rank's GPU the current device. It counts round the visible ones, so a launcher may show
/// each rank all of them or only its own.
void choose_gpu(int local_rank);

}  // namespace kiln::cuda
