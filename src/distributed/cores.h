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

/// Gives OpenMP an equal share of the cores that `ranks` processes have in common, unless
/// OMP_NUM_THREADS is set.
void split_cores_among(int ranks);

}  // namespace kiln::distributed
