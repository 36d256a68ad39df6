#pragma once

// checksums.txt has a line "CRC-32 SIZE NAME" for each other file that kiln put in a folder. It
// shows damage, and it tells kiln's files from those that the user has added or changed.

#include <map>
#include <string>

#include "system/file.h"

namespace kiln {

inline constexpr const char* kChecksumsName = "checksums.txt";

/// Reads the whole file, and returns the line that stands for it.
[[nodiscard]] std::string checksum_line(const Path& file);
void write_checksums(const Path& folder);
/// Returns the lines of the folder's list, by their files' names.
[[nodiscard]] std::map<std::string, std::string> read_checksums(const Path& folder);

/// Removes the files that are as the list says, and the folder if it has no others. A link to a
/// folder, or a folder with no list, stays as it is.
void remove_listed_files(const Path& folder);

}  // namespace kiln
