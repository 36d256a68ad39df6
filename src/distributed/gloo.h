#pragma once

#include <memory>

#include "distributed/control_plane.h"

namespace kiln::distributed {

/// Rejects a run of several ranks if this kiln was built without Gloo.
void require_gloo();

/// Connects each rank to each other one, for collectives on the host. All ranks must call it. A
/// collective that fails ends the run, and does not throw.
[[nodiscard]] std::shared_ptr<Transport> connect_with_gloo(
    const std::shared_ptr<ControlPlane>& control_plane, int rank, const Launch& launch);

}  // namespace kiln::distributed
