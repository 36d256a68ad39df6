#pragma once

// Flags that several commands share.

#include "cli/command.h"
#include "cli/text_flags.h"
#include "train/step_size.h"

namespace kiln::cli {

inline constexpr const char* kModelHelp =
    "A Hugging Face folder or id (HuggingFaceTB/SmolLM2-135M), a run directory, an adapter, a "
    "config.json, a preset (k12, d12), a shape (layers=2,heads=2,channels=64,context=64) or an "
    "llm.c .bin";

// Sections of the help that flags are added to from several places.
inline constexpr const char* kDataSection = "The model and the data";
inline constexpr const char* kOptimizerSection = "The optimizer";
inline constexpr const char* kDeviceSection = "The device";

inline constexpr const char* kNoGraphHelp = "Launch each kernel instead of replaying a CUDA graph";

/// Declares the flags that choose a device and its kernels.
void declare_device(Command& command, ComputeSettings& settings);
/// Declares those, and --json.
void declare_compute(Command& command, ComputeSettings& settings, bool& json);

/// Those flags together, for a command that keeps no other settings of the library's.
struct ComputeFlags : ComputeSettings {
  bool json = false;

  void declare(Command& command) { declare_compute(command, *this, json); }
};

void declare_json(Command& command, bool& json);

void declare_model_and_data(Command& command, TrainSettings& settings);
/// Declares the flags that decide the work of one training step.
void declare_step(Command& command, TrainSettings& settings);

}  // namespace kiln::cli
