#pragma once

#include "data/hellaswag.h"
#include "formats/model_source.h"
#include "train/run_directory.h"
#include "train/train_loop.h"

namespace kiln {

/// A run, with every default filled in. An interval of 0 means only at the end.
struct TrainingRun {
  TokenStream data, validation;
  std::vector<Question> hellaswag;
  Tokenizer tokenizer;
  StepSettings step;
  Schedule schedule;
  int64_t val_every = 0;
  int64_t sample_every = 0;
  int64_t sample_tokens = 0;
  int64_t save_every = 0;
  double save_minutes = 0;
  Retention retention;
  RunSettings settings;
  distributed::ProcessGroup group;

  /// Validation and sampling, as `step`'s sizes would have them.
  [[nodiscard]] OtherWork other_work(const StepSettings& sizes) const;
};

struct TrainingSummary {
  Json last_line;  ///< Of metrics.jsonl.
  std::optional<double> median_milliseconds{};
  int64_t memory_bytes = 0;  ///< In use on a GPU, by anyone; on the CPU, the plan's.
  std::string sample{};
};

/// Trains from the directory's checkpoint, or else from `model`. Progress goes to stderr. Only
/// rank 0 writes, and only its summary is whole.
[[nodiscard]] TrainingSummary train(const Compute& compute, const ModelSource& model,
                                    const TrainingRun& run, RunDirectory& directory);

[[nodiscard]] double median(std::vector<double> values);
/// See TrainingSummary::memory_bytes.
[[nodiscard]] int64_t memory_in_use(const Compute& compute, const Config& config,
                                    const StepSettings& settings);

}  // namespace kiln
