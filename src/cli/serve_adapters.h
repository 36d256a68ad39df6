#pragma once

#include "cli/flags.h"

namespace kiln::cli {

/// The adapters of `kiln serve --adapter NAME=PATH`, each on the served model.
struct NamedAdapters {
  std::vector<std::string> names;
  std::vector<ModelSource> sources;
};

/// Rejects those that cannot share the model. If --quantize leaves it open, the model gets the
/// format that they were trained on.
[[nodiscard]] NamedAdapters open_adapters(const std::vector<std::string>& entries,
                                          const RunModelFlags& flags, ModelSource& model);

}  // namespace kiln::cli
