#pragma once

#include "llmc/inputs.h"
#include "ops/plan.h"

namespace kiln::llmc {

/// Trains with kiln's engine on llm.c's data order, and with its output and files. `gpu_load` gives
/// the text for -lg.
void train(const Compute& compute, Inputs& inputs, const std::function<std::string()>& gpu_load);

}  // namespace kiln::llmc
