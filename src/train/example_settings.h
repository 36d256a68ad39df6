#pragma once

#include "data/examples.h"
#include "train/setting.h"

namespace kiln {

/// A setting that has its default has no value, so that a run on text stores none of them.
[[nodiscard]] SettingsTable table_of(ExampleOptions& options);

/// Rejects any of these settings that is not at its default, for data that turns out to be text.
void reject_example_settings(ExampleOptions options);

}  // namespace kiln
