#pragma once

#include <optional>
#include <string>

#include "ops/backend.h"

namespace kiln::cuda {

struct Options {
  bool cudnn = true;
  /// Matmul choices to follow, from an earlier run. Empty uses those in the user's cache.
  std::string tuning_file{};
  /// Pass over a file that is missing, or is for another card or library, instead of rejecting it.
  bool tuning_is_optional = false;
};

/// Nothing if a usable GPU is there.
[[nodiscard]] std::optional<std::string> why_unavailable();

/// The current device's load, clocks, power and temperature, on one line.
[[nodiscard]] std::string describe_load();

/// On the current CUDA device. Throws an InputError that says why if there is none.
[[nodiscard]] std::unique_ptr<Backend> make_backend(const Options& options = {});

}  // namespace kiln::cuda
