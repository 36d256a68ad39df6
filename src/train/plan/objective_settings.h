#pragma once

#include "ops/preference.h"
#include "settings/train_settings.h"

namespace kiln {

/// For a new run with `--objective auto`: becomes GRPO with a reward, or DPO if the data holds
/// preferences. An objective that is set gets its defaults, and flags that it has no use for are
/// rejected.
void resolve_objective(TrainSettings& settings, bool is_resumed);

/// A run directory may come from anyone, so a reward program must be among the requested settings.
void reject_stored_programs(const TrainSettings& requested, const TrainSettings& merged);

/// Of resolved settings, or nothing for cross-entropy.
[[nodiscard]] std::optional<PreferenceLoss> preference_loss_of(const TrainSettings& settings);

}  // namespace kiln
