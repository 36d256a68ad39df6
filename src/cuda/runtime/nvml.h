#pragma once

#include <string>

namespace kiln::cuda {

/// Implements `describe_load`.
[[nodiscard]] std::string read_load_from_nvml();

}  // namespace kiln::cuda
