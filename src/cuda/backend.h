#pragma once

#include <optional>
#include <string>

#include "ops/backend.h"

namespace kiln::cuda {

struct Options {
  bool cudnn = true;
  /// Matmul choices to follow, from an earlier run. Empty uses those in the user's cache.
  std::string tuning_file{};
};

/// Nothing if a usable GPU is there.
[[nodiscard]] std::optional<std::string> why_unavailable();

/// On the current CUDA device. Throws an InputError that says why if there is none.
[[nodiscard]] std::unique_ptr<Backend> make_backend(const Options& options = {});

}  // namespace kiln::cuda
