#pragma once

#include "ops/backend.h"

namespace kiln::cuda {

/// What a planned GPU and its host count as having. Only --memory limits the plan.
inline constexpr int64_t kAnyMemory = int64_t{1} << 50;

/// Stands in for a GPU that is not at hand, so that a dry run can size a job for it. It runs no
/// fused kernel that only some cards have, and takes as much scratch as those that need the most.
[[nodiscard]] std::unique_ptr<Backend> make_planned_gpu();

[[nodiscard]] bool is_planned_gpu(const Backend& backend);

}  // namespace kiln::cuda
