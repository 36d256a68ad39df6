#pragma once

#include "settings/train_settings.h"

namespace kiln {

/// For a new run with `--objective auto`: becomes GRPO with a reward, distillation with a teacher,
/// or DPO if the data holds preferences. An objective that is set gets its defaults, and flags that
/// it has no use for are rejected.
void resolve_objective(TrainSettings& settings, bool is_resumed);

/// A run directory may come from anyone, so a reward program must be among the requested settings.
void reject_stored_programs(const TrainSettings& requested, const TrainSettings& merged);

/// Whether the objective only nudges a model, so that the rate of fine-tuning would wreck it.
[[nodiscard]] bool nudges(ObjectiveChoice objective);

}  // namespace kiln
