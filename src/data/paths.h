#pragma once

#include <map>
#include <string>
#include <vector>

#include "data/options.h"
#include "system/file.h"

namespace kiln {

/// The files that each of these paths, folders and globs names, in sorted order. `-` stands for
/// standard input, and hf:// for a data set on the hub. A folder is walked without its hidden
/// entries and its binary files, and neither a folder nor a glob gives what kiln itself has
/// written; a list is empty if that is all there was. `flag` is for messages. Under the rules of
/// version 1, only the run in `own_run` is left out.
[[nodiscard]] std::vector<std::vector<Path>> expand_each(const std::vector<std::string>& patterns,
                                                         std::string_view flag, DataRules rules,
                                                         const Path& own_run = {});
/// The same files in one list.
[[nodiscard]] std::vector<Path> expand_paths(const std::vector<std::string>& patterns,
                                             std::string_view flag);

[[nodiscard]] std::vector<Path> flattened(const std::vector<std::vector<Path>>& lists);

/// The entries of a folder, if it exists, that are named `prefix` and a number, by that number.
[[nodiscard]] std::map<int64_t, Path> numbered_entries(const Path& folder, std::string_view prefix);

}  // namespace kiln
