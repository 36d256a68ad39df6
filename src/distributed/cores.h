#pragma once

// How the ranks on one machine share its cores.

#include <string>

namespace kiln::distributed {

/// Unless it is told otherwise, Open MPI binds each rank to one core, or to a socket that need not
/// be its GPU's. This undoes that binding for the calling thread, and for the threads that it
/// starts later.
void undo_default_binding();

/// Returns this process's CPU affinity mask as bytes, so that ranks can compare theirs.
[[nodiscard]] std::string allowed_cores();

/// Gives OpenMP an equal share of the cores that `on_same_cores` processes have in common, and no
/// more than an equal share of a container's quota among `on_machine`. OMP_NUM_THREADS overrides
/// it.
void split_cores_among(int on_same_cores, int on_machine);

}  // namespace kiln::distributed
