#pragma once

#include "ops/backend.h"

namespace kiln::cpu {

/// The fp32 reference. Work is done by the time that a call returns.
[[nodiscard]] std::unique_ptr<Backend> make_backend();

}  // namespace kiln::cpu
