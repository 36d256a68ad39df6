#pragma once

// Flags that say how text becomes tokens.

#include "cli/command.h"
#include "train/text_settings.h"

namespace kiln::cli {

inline constexpr const char* kDataHelp =
    "Text, JSON Lines and token shards, as files, folders or globs; - is standard input";

void declare_tokenizer(Command& command, TextSettings& settings);
/// Declares --tokenizer and the flags for reading text files.
void declare_text(Command& command, TextSettings& settings);

}  // namespace kiln::cli
