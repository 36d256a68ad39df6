#pragma once

#include "settings/train_settings.h"
#include "train/plan/fit_batch.h"

namespace kiln {

/// Whether the plan may move things to host memory: if it is asked to, or on a GPU unless it is
/// told not to.
[[nodiscard]] bool may_offload(const TrainSettings& settings, const Backend& backend);

/// What offloading may take. The host of a GPU that is only planned for is not known.
[[nodiscard]] int64_t usable_host_memory(const Backend& backend);

/// Shards and offloads the step as far as it needs to fit in `usable` bytes on every rank. Unasked,
/// it does so only if no smaller micro-batch or recomputation is enough. The batch is left for
/// `fit_batch` to set. All ranks must call it.
[[nodiscard]] StepSettings placed(StepSettings step, const TrainSettings& settings,
                                  const Config& config, const Backend& backend,
                                  const BytesFor& bytes_for, int64_t usable,
                                  const distributed::ProcessGroup& group);

/// The pinned host memory that a rank's step keeps its tensors in.
[[nodiscard]] int64_t host_bytes(const Compute& compute, const Config& config,
                                 const StepSettings& step);

/// Rejects a step that offloads more than this machine's ranks have room for.
void check_host_memory(const Compute& compute, const Config& config, const StepSettings& step,
                       const distributed::ProcessGroup& group);

}  // namespace kiln
