#pragma once

#include "io/file.h"

namespace kiln {

/// A text file as clean UTF-8 bytes: no byte-order mark, and LF for CRLF. UTF-16 with a mark is
/// converted. A file that is clean already stays mapped. Empty for a file with no text. Any other
/// encoding, or a binary file, is rejected with its line.
[[nodiscard]] Tensor read_text(const MappedFile& file);

}  // namespace kiln
