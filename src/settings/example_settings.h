#pragma once

#include "data/examples.h"
#include "settings/setting.h"

namespace kiln {

[[nodiscard]] SettingsTable table_of(ExampleOptions& options);

/// Rejects any of these settings that is not at its default, for data that turns out to be text.
void reject_example_settings(const ExampleOptions& options);

}  // namespace kiln
