#pragma once

#include "train/plan/run_task.h"

namespace kiln {

/// As `open_task`. If its loss has a reference, a new run scores the data with the engine's weights
/// and stores the result in its directory. So no second model is kept, and a resumed run needs
/// none.
[[nodiscard]] std::unique_ptr<Task> open_task_with_references(const RunPlan& plan, Engine& engine);

}  // namespace kiln
