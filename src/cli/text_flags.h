#pragma once

// Flags that say how text becomes tokens.

#include "cli/command.h"
#include "data/text.h"
#include "train/text_settings.h"

namespace kiln::cli {

inline constexpr const char* kDataHelp =
    "Text, JSON, CSV, Parquet, Arrow and token shards, as files, folders or globs; - is standard "
    "input";

void declare_tokenizer(Command& command, TextSettings& settings);
/// Declares the flags for reading text and records.
void declare_text_files(Command& command, TextSettings& settings);
/// Declares those and --tokenizer.
void declare_reading(Command& command, TextSettings& settings);
/// Declares those, and the flags for turning files into a stream of tokens.
void declare_text(Command& command, TextSettings& settings);

}  // namespace kiln::cli
