#pragma once

#include "ops/backend.h"

namespace kiln::cuda {

/// A GPU of this name, with its peak speeds if the name is one that kiln knows exactly.
[[nodiscard]] DeviceInfo info_by_name(const std::string& name);

}  // namespace kiln::cuda
