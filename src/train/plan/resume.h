#pragma once

// What a resumed run takes from the stored one, and which of its settings may change.

#include "train/plan/run_plan.h"

namespace kiln {

/// Gives the settings that the user left alone the values of the run that is resumed, if there is
/// one. All ranks must call it.
[[nodiscard]] TrainSettings resumed_settings(const TrainSettings& requested,
                                             const RunDirectory& directory,
                                             const distributed::ProcessGroup& group);

/// Returns the second warm-up of a resumed run: a new one if more steps have lifted its rate, and
/// otherwise any that it had.
[[nodiscard]] Rewarm rewarm_for(const Schedule& schedule, const RunDirectory::Resumed& resumed);

/// Rejects each change that the resumed run cannot take, and logs the others.
void check_changes(const RunPlan& plan);

}  // namespace kiln
