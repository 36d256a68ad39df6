#pragma once

#include <cstdint>

namespace kiln {

/// The formats that Apache Arrow reads for kiln.
enum class TableKind : uint8_t { kNone, kParquet, kArrowFile, kArrowStream };

}  // namespace kiln
