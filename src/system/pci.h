#pragma once

#include "system/file.h"

namespace kiln {

/// Whether Linux lists a graphics card of NVIDIA's. It does so even if no driver is installed.
[[nodiscard]] bool has_nvidia_card(const Path& devices = "/sys/bus/pci/devices");

}  // namespace kiln
