#pragma once

#include <string>
#include <vector>

#include "io/file.h"

namespace kiln {

/// The files that these paths, folders and globs name. Folders are walked in sorted order, without
/// their hidden entries. `flag` is for messages.
[[nodiscard]] std::vector<Path> expand_paths(const std::vector<std::string>& patterns,
                                             std::string_view flag);

}  // namespace kiln
