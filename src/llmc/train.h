#pragma once

#include "llmc/inputs.h"
#include "llmc/loader.h"
#include "train/loop/train_loop.h"

namespace kiln::llmc {

/// Trains with kiln's engine, but in llm.c's data order and with its output and files.
class Trainer {
 public:
  /// Loads the checkpoint, or else the model, onto the device.
  Trainer(const Compute& compute, Inputs& inputs);

  /// Takes the remaining steps. Call it once. `gpu_load` gives the text that -lg prints.
  void train(const std::function<std::string()>& gpu_load, const StopCheck& should_stop);

 private:
  const Compute& compute_;
  Inputs& inputs_;
  SampleLoader loader_;
  Engine engine_;
};

}  // namespace kiln::llmc
