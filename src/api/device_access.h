#pragma once

#include "kiln/device.h"
#include "ops/backend.h"

namespace kiln {

/// Lets kiln's own layers run their ops on a public Device.
struct DeviceAccess {
  [[nodiscard]] static Device wrap(std::shared_ptr<Backend> backend);
  [[nodiscard]] static Backend& backend(const Device& device);
  /// Allocates as `Device::allocate` does.
  [[nodiscard]] static Allocator& memory(const Device& device);
};

}  // namespace kiln
