#pragma once

// How a k preset trains, wherever the user has not said. These defaults serve only a run that
// starts. They are stored with it like any flag, so a resumed run keeps the ones that it had.

#include <functional>

#include "settings/train_settings.h"

namespace kiln {

/// Whether there is a budget and no --model, so that the budget chooses a preset.
[[nodiscard]] bool leaves_size_open(const TrainSettings& settings);

/// Returns the depth of the preset that makes the most of a budget. `tokens_for` says how many
/// tokens the budget gives a model.
[[nodiscard]] int64_t depth_for_budget(int64_t vocab,
                                       const std::function<double(const Config&)>& tokens_for);

/// Returns the tokens that a preset trains on if there is no budget.
[[nodiscard]] double default_preset_tokens(const Config& config, int64_t tokens_per_epoch);

/// Returns the tokens of a run of so many steps, if their size is the preset's to choose.
[[nodiscard]] double preset_tokens_in(int64_t steps);

/// Fills in the optimizer, the initialisation and the other defaults that all sizes share.
[[nodiscard]] TrainSettings with_preset_defaults(TrainSettings settings);

/// FP8 is a default only where its speed and its loss have been measured.
[[nodiscard]] bool defaults_to_fp8(const Config& config, const DeviceInfo& device);

/// Fills in the optimizer's settings, the size of a step and the precision, for a run of about
/// `tokens`. `settings.seq` must be set.
[[nodiscard]] TrainSettings with_sized_defaults(TrainSettings settings, const Config& config,
                                                double tokens, const Compute& compute);

/// Returns the weight decay, once the rate and the number of steps are set.
[[nodiscard]] float preset_weight_decay(const TrainSettings& settings, const Config& config);

/// Beyond so many passes, the same text teaches little more.
inline constexpr int64_t kMostUsefulEpochs = 4;
/// Leaves out those of a run's tokens that lie beyond so many passes.
[[nodiscard]] double useful_tokens(double tokens, int64_t tokens_per_epoch);

}  // namespace kiln
