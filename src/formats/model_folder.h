#pragma once

// Finds the folder that a --model names, which may be one of a run that is still going on.

#include <functional>
#include <string>

#include "system/file.h"

namespace kiln {

/// Whether the spec is a folder, or RUN/best.
[[nodiscard]] bool names_model_folder(const std::string& spec);

/// Calls `open` with the folder itself, a run's newest whole checkpoint, or its best model, once
/// the checksums have been compared. If the run removes that folder meanwhile, it calls `open`
/// again with the successor. So `open` must map or read all that is needed later.
void with_model_folder(const std::string& spec, const std::function<void(const Path&)>& open);

}  // namespace kiln
