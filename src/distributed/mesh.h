#pragma once

#include <memory>

#include "distributed/control_plane.h"

namespace kiln::distributed {

/// Connects each rank to each other one over TCP, for collectives on the host. All ranks must call
/// it. A collective that fails ends the run, and does not throw.
[[nodiscard]] std::shared_ptr<Transport> connect_mesh(
    const std::shared_ptr<ControlPlane>& control_plane, int rank, int ranks);

}  // namespace kiln::distributed
