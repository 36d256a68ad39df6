#pragma once

// Tells what a data file holds, by its name and its first bytes.

#include "data/arrow/table_kind.h"
#include "data/input.h"

namespace kiln {

/// The format that a name such as "a.jsonl" stands for, or kAuto if it says nothing.
[[nodiscard]] TextFormat format_by_name(const Path& name, DataRules rules);

[[nodiscard]] TableKind table_kind(Input& input);

/// Opens a data file and unpacks it. One that would be misread as text, such as a PDF, is rejected.
[[nodiscard]] std::shared_ptr<Input> open_input(const Path& path, const TextOptions& options);

/// Whether a file in a folder of data is neither text, records nor tokens: a picture, say.
[[nodiscard]] bool is_foreign(const Path& path, DataRules rules);

/// Why a file that starts so cannot be data, and what to do about it. Empty if there is no advice.
[[nodiscard]] std::string_view advice_for(std::string_view opening);

}  // namespace kiln
