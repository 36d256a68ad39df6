#pragma once

// How the ranks on one machine share its cores.

#include <string>

namespace kiln::distributed {

/// Unless it is told otherwise, Open MPI binds each rank to one core, or to a socket that need not
/// be its GPU's. This frees the calling thread, and those that it starts later.
void undo_default_binding();

/// Equal for two processes if they may run on the same cores.
[[nodiscard]] std::string allowed_cores();

/// Takes this process's part of those cores for OpenMP, unless OMP_NUM_THREADS is set.
void split_cores_among(int ranks);

}  // namespace kiln::distributed
