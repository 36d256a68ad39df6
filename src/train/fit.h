#pragma once

#include <optional>

#include "train/engine.h"

namespace kiln {

/// Kernels number a micro-batch's tokens in 32 bits, and a step's all sit in pinned memory.
inline constexpr int64_t kMaxBatchTokens = int64_t{1} << 24;
inline constexpr int64_t kMaxStepTokens = int64_t{1} << 28;

/// What the user asked of a step's size.
struct BatchRequest {
  std::optional<int64_t> batch;            ///< Nothing means the largest that fits.
  std::optional<int64_t> tokens_per_step;  ///< Nothing means one micro-batch.
};

/// The device memory that a step with these settings needs.
using BytesFor = std::function<int64_t(const StepSettings&)>;

/// Sets `batch` and `micro_batches` so that the run fits in `usable` bytes. If it cannot, the error
/// starts with `shortfall(needed bytes)` and names settings that would fit.
[[nodiscard]] StepSettings fit_batch(StepSettings settings, const BatchRequest& request,
                                     const BytesFor& bytes_for, int64_t usable,
                                     const std::function<std::string(int64_t)>& shortfall);

/// Rejects a model whose parameters alone do not fit, without the wait for a plan of its step.
void check_parameters_fit(const Backend& backend, const Config& config);

/// By level, as --recompute spells them.
inline constexpr std::array<std::string_view, 4> kRecomputeNames{"none", "norms", "mlp", "block"};

}  // namespace kiln
