#pragma once

#include <optional>

#include "distributed/process_group.h"
#include "train/loop/engine.h"

namespace kiln {

/// Rejects a micro-batch or a step that is too large for any device, under the names of the flags
/// for these three.
void check_step_size(int64_t batch, int64_t seq, int64_t tokens,
                     const std::array<std::string_view, 3>& flags);

/// What the user asked of a step's size.
struct BatchRequest {
  std::optional<int64_t> batch;            ///< Nothing means the largest that fits.
  std::optional<int64_t> tokens_per_step;  ///< Nothing means a micro-batch on each rank.
  int ranks = 1;
  /// A step that does not fit is split, and then recomputed, before it is refused.
  bool adapts = false;
};

/// The device memory that a step with these settings needs.
using BytesFor = std::function<int64_t(const StepSettings&)>;

/// Sets `batch` and `micro_batches` so that the run fits in `usable` bytes. If it cannot, the error
/// starts with `shortfall(needed bytes)` and names settings that would fit. A batch that would
/// leave a rank without work is lowered.
[[nodiscard]] StepSettings fit_batch(StepSettings settings, const BatchRequest& request,
                                     const BytesFor& bytes_for, int64_t usable,
                                     const std::function<std::string(int64_t)>& shortfall);

/// As `usable_bytes` and `describe_shortfall`, for ranks: those on one machine share its memory.
[[nodiscard]] int64_t usable_by_rank(const Backend& backend,
                                     const distributed::ProcessGroup& group);
[[nodiscard]] std::string describe_rank_shortfall(const Backend& backend,
                                                  const distributed::ProcessGroup& group,
                                                  int64_t needed);

struct MemoryBudget {
  int64_t usable;
  std::function<std::string(int64_t needed)> shortfall;  ///< "needs …, and …"
};

/// Rejects a model whose parameters alone do not fit, without the wait for a plan of its step.
void check_parameters_fit(const Compute& compute, const Config& config, const MemoryBudget& budget,
                          DType optimizer_state = DType::kF32);

}  // namespace kiln
