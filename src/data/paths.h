#pragma once

#include <map>
#include <string>
#include <vector>

#include "system/file.h"

namespace kiln {

/// The files that these paths, folders and globs name. Folders are walked in sorted order, without
/// their hidden entries and their binary files. `-` stands for standard input. `flag` is for
/// messages.
[[nodiscard]] std::vector<Path> expand_paths(const std::vector<std::string>& patterns,
                                             std::string_view flag);

/// The entries of a folder, if it exists, that are named `prefix` and a number, by that number.
[[nodiscard]] std::map<int64_t, Path> numbered_entries(const Path& folder, std::string_view prefix);

}  // namespace kiln
