#pragma once

// hf://datasets/OWNER/NAME[@REVISION], and then either [:CONFIG][:SPLIT] or /PATH, which is a file,
// a folder or a glob.

#include <optional>
#include <string>
#include <vector>

#include "system/file.h"

namespace kiln {

inline constexpr std::string_view kHubScheme = "hf://";

/// OWNER/NAME, if the spec has that form.
[[nodiscard]] std::optional<std::string> hub_dataset_id(const std::string& spec);

/// Downloads the files that the spec names, and returns their places in the cache. The default
/// split is train.
[[nodiscard]] std::vector<Path> hub_dataset_files(const std::string& spec);

}  // namespace kiln
