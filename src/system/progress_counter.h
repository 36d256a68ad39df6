#pragma once

#include <cstdint>

namespace kiln {

/// Long work calls this now and then, from any thread, so that other ranks do not take it for a
/// hang.
void note_progress();
[[nodiscard]] std::int64_t progress_count();

}  // namespace kiln
