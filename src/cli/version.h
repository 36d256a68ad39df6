#pragma once

#include <string>

namespace kiln::cli {

/// Three lines: the version, the optional parts that were built in, and the GPU or why there is
/// none.
[[nodiscard]] std::string version_text();

}  // namespace kiln::cli
