#pragma once

#include "model/weights.h"

namespace kiln::llmc {

/// `d12`, `gpt2:d12` or `gpt3:c768`, as `-e` takes them.
[[nodiscard]] Config config_of(const std::string& descriptor);

/// The weights that llm.c starts from, before any rounding to bf16.
[[nodiscard]] Weights initial_weights(const Config& config);

}  // namespace kiln::llmc
