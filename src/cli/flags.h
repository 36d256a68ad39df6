#pragma once

// Flags that several commands share.

#include "cli/command.h"
#include "data/text.h"
#include "train/plan/step_settings.h"

namespace kiln::cli {

/// The flags that choose a device and its kernels, and --json, for a command that keeps no other
/// settings of the library's.
struct ComputeFlags : ComputeSettings {
  bool json = false;

  void declare(Command& command);
};

/// The model that a command runs.
struct RunModelFlags {
  std::string model, base;
  std::string quantize = "auto";

  void declare_model(Command& command);
  void declare_quantize(Command& command);
  [[nodiscard]] ModelSource open() const;
};

void declare_json(Command& command, bool& json);

/// Declares --tokenizer under the current heading.
void declare_tokenizer(Command& command, TextSettings& settings);
/// Declares the flags for reading text and records, without those for tokens.
void declare_text_files(Command& command, TextSettings& settings);

}  // namespace kiln::cli
