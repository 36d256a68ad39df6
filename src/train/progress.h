#pragma once

#include <chrono>
#include <optional>

#include "train/engine.h"

namespace kiln {

/// Turns a step's time into rates.
struct Throughput {
  Throughput(const Compute& compute, const Config& config, const StepSettings& settings);

  [[nodiscard]] double tokens_per_second(double milliseconds) const {
    return tokens / milliseconds * 1000;
  }
  /// The share of the card's peak that went into the model's arithmetic, if the peak is known.
  [[nodiscard]] std::optional<double> mfu(double milliseconds) const;

  double tokens;
  double flops_per_token;
  std::optional<double> peak_flops;
};

/// Shows training on stderr: one line that is redrawn on a terminal, or else a line now and then.
class Progress {
 public:
  Progress(Throughput throughput, int64_t steps);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void show(const StepResult& result, std::optional<double> val_loss);

 private:
  Throughput throughput_;
  int64_t steps_;
  int64_t timed_ = 0;
  double milliseconds_ = 0;  ///< A moving average.
  std::chrono::steady_clock::time_point shown_;
};

}  // namespace kiln
