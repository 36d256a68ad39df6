#pragma once

// Finds the files of a run's sources. A source is one value of --data or of --val.

#include "settings/train_settings.h"

namespace kiln {

struct DataSource {
  std::string name;
  std::vector<Path> files;
};

struct SourceFiles {
  std::vector<DataSource> data, val;
  bool val_is_data = false;  ///< --val names the very files of --data.
};

/// The share of --data that --val holds out, if it is a fraction, or 0 if it is `none`.
[[nodiscard]] std::optional<double> held_out_fraction(const TrainSettings& settings);

/// No file is in both lists, unless there is nothing else. With --weights, `data` has one source
/// for each weight. Otherwise a flag with very many values, as from the shell's own glob, is one
/// source.
[[nodiscard]] SourceFiles find_sources(const TrainSettings& settings, DataRules rules);

[[nodiscard]] std::vector<Path> files_of(const std::vector<DataSource>& sources);

}  // namespace kiln
