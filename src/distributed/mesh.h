#pragma once

#include "distributed/control_plane.h"

namespace kiln::distributed {

/// Connects each rank to each other one, and returns the sockets by rank. This rank's own is
/// closed. All ranks must call it.
[[nodiscard]] Links connect_mesh(Rendezvous& joined);

/// Collectives on the host, over those sockets. One that fails ends the run, and does not throw.
[[nodiscard]] std::shared_ptr<Transport> mesh_transport(
    Links mesh, int rank, std::shared_ptr<ControlPlane> control_plane);

}  // namespace kiln::distributed
