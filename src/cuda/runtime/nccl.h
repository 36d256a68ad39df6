#pragma once

#include "distributed/process_group.h"
#include "ops/backend.h"
#include "ops/communicator.h"

namespace kiln::cuda {

/// Implements `make_communicator`.
[[nodiscard]] std::shared_ptr<Communicator> make_nccl_communicator(
    const std::shared_ptr<Backend>& backend, const distributed::ProcessGroup& group);

}  // namespace kiln::cuda
