#pragma once

// Settings as a TOML file. Each key is a flag's name without its dashes, as in `val-every = 100`.

#include "settings/train_settings.h"
#include "system/file.h"

namespace kiln {

/// Gives the file's values to the settings that the user left alone.
[[nodiscard]] TrainSettings with_config_file(const TrainSettings& settings, const Path& file);

/// Writes a file that gives these flags. It replaces only one that it has written itself.
void write_config_file(const StoredFlags& flags, const Path& file);

}  // namespace kiln
