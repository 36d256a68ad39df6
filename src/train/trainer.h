#pragma once

#include "io/model_source.h"
#include "train/engine.h"

namespace kiln {

/// A run, with every default filled in.
struct TrainingRun {
  TokenStream data, validation;
  Tokenizer tokenizer;
  StepSettings step;
  Schedule schedule;
  int64_t val_every = 0;  ///< 0 means only at the end, for this and the next.
  int64_t save_every = 0;
  int64_t sample_tokens = 0;
  Path out;

  /// Validation and sampling, as `step`'s sizes would have them.
  [[nodiscard]] OtherWork other_work(const StepSettings& settings) const;
};

struct TrainingSummary {
  double loss = 0;
  double val_loss = 0;
  double median_milliseconds = 0;
  int64_t memory_bytes = 0;  ///< In use on a GPU, by anyone; on the CPU, the plan's.
  Path model;
  std::string sample;
};

/// Trains, writing metrics.jsonl and checkpoints to `run.out` and progress to stderr.
[[nodiscard]] TrainingSummary train(const Compute& compute, const ModelSource& model,
                                    const TrainingRun& run);

[[nodiscard]] double median(std::vector<double> values);
/// See TrainingSummary::memory_bytes.
[[nodiscard]] int64_t memory_in_use(const Compute& compute, const Config& config,
                                    const StepSettings& settings);

}  // namespace kiln
