#pragma once

#include <optional>
#include <string>

namespace kiln::cuda {

/// What NVIDIA's driver says of this machine. Asking needs no library but the driver's own.
struct DriverReport {
  std::string error;   ///< Why the driver shows no card. The rest is set only if this is empty.
  int cuda_major = 0;  ///< The newest CUDA whose programs the driver runs.
  std::string card;    ///< The name of the visible card with the highest compute capability.
  int capability = 0;  ///< That card's, as 10 · major + minor.
};

/// Returns nothing if no driver is installed.
[[nodiscard]] std::optional<DriverReport> probe_driver();

}  // namespace kiln::cuda
