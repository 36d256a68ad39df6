#pragma once

// From the user's settings to those of one step, with a batch that fits the device.

#include "settings/train_settings.h"
#include "train/plan/fit_batch.h"

namespace kiln {

/// Checks --seq against the model's context. Its default is that context, up to `usual`.
[[nodiscard]] int64_t resolve_seq(std::optional<int64_t> seq, const Config& config,
                                  int64_t usual = 1024);

/// Fills in all but the objective, `batch` and `micro_batches`, which need a device.
[[nodiscard]] StepSettings step_settings(const TrainSettings& settings, const Config& config);

/// Also fits the step to every rank's memory, by a smaller micro-batch, recomputation, sharding
/// and offloading. If that fails, it rejects the settings. All ranks must call it.
[[nodiscard]] StepSettings fit_step(
    const TrainSettings& settings, const Config& config, const Compute& compute,
    const BytesFor& bytes_for, const distributed::ProcessGroup& group = {},
    bool has_examples = false, std::shared_ptr<const Objective> objective = mean_cross_entropy());

}  // namespace kiln
