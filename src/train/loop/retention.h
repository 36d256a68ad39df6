#pragma once

#include <set>

// Decides which entries of a run's folder kiln may rename or remove. A name proves nothing, since
// step_20241231 may be the user's.

#include "system/file.h"

namespace kiln {

/// Says which checkpoints are kept, besides those at which the run was once finished.
struct Retention {
  int64_t last = 0;   ///< The number of recent ones, or 0 to keep all.
  int64_t every = 0;  ///< Checkpoints at multiples of this step are kept too, unless it is 0.
};

/// Whether the run has a checkpoint that kiln wrote, whole or damaged.
[[nodiscard]] bool has_own_checkpoint(const Path& run);

/// Rejects a run if something of the user's has a name that it may need for a checkpoint or a best
/// model, on its way from step `start` to step `end`.
void check_names_are_free(const Path& run, int64_t start, int64_t end);

/// Renames the damaged checkpoints after a step, so that their steps can be saved again. They are
/// not deleted, because the user may want to recover something from them.
void set_aside_checkpoints_after(const Path& run, int64_t step);

void remove_old_checkpoints(const Path& run, Retention retention,
                            const std::set<int64_t>& early_stops);

}  // namespace kiln
