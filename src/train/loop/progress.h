#pragma once

#include <optional>

#include "system/json.h"
#include "system/status_line.h"
#include "train/loop/engine.h"

namespace kiln {

/// Turns a step's time into rates.
struct Throughput {
  Throughput(const Compute& compute, const Config& config, const StepSettings& settings);

  [[nodiscard]] double tokens_per_second(double milliseconds) const {
    return tokens / milliseconds * 1000;
  }
  /// The share of the cards' peak that went into the model's arithmetic, if the peak is known.
  [[nodiscard]] std::optional<double> mfu(double milliseconds) const;

  double tokens;
  double flops_per_token;
  std::optional<double> peak_flops;  ///< Of all ranks together.
};

/// What goes before a device's name: "8 × " for as many ranks, and nothing for one.
[[nodiscard]] std::string ranks_of(const Compute& compute);

/// Shows training on a status line.
class Progress {
 public:
  /// `val_name` goes before a validation loss.
  Progress(Throughput throughput, int64_t steps, std::string_view val_name);

  /// `line` is the step's in metrics.jsonl.
  void show(const StepResult& result, const Json& line);

 private:
  Throughput throughput_;
  int64_t steps_;
  std::string val_name_;
  int64_t timed_ = 0;
  double milliseconds_ = 0;  ///< A moving average.
  StatusLine status_;
};

}  // namespace kiln
