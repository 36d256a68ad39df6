#pragma once

#include "model/weight_source.h"

namespace kiln::llmc {

/// `d12`, `gpt2:d12` or `gpt3:c768`, as `-e` takes them.
[[nodiscard]] Config config_of(const std::string& descriptor);

/// The weights that llm.c starts from, before any rounding to bf16. All come from one generator,
/// so they must be read in the order of the table.
[[nodiscard]] WeightSource initial_weights(const Config& config);

}  // namespace kiln::llmc
