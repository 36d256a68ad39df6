#pragma once

// Training and fine-tuning, with the same run directories and the same results as `kiln train`.

#include <map>

#include "kiln/model.h"

namespace kiln::lm {

/// An answer that the model has written, for a reward to score.
struct Attempt {
  std::string prompt{};                ///< The words of the prompt's last turn.
  std::string completion{};            ///< With any reasoning.
  std::vector<std::int32_t> tokens{};  ///< With the stop token, if it came.
  std::string record{};                ///< The whole record, as JSON.
};

struct RewardFunction {
  std::string name{};  ///< For metrics and messages: letters, digits and underscores.
  /// Gives a score for each of a step's answers, or nothing where it does not apply. If it throws,
  /// the run is saved and ends.
  std::function<std::vector<std::optional<double>>(const std::vector<Attempt>&)> score{};
};

/// Each member has the meaning of the flag of `kiln train`. One that is left empty gets that flag's
/// default or, when a run resumes, the run's own value.
struct TrainSettings {
  std::string model{};
  std::string tokenizer{};
  std::vector<std::string> data{};
  std::vector<std::string> val{};
  std::string out{};
  bool resume = false;

  std::optional<std::int64_t> lora{};  ///< The adapters' rank. Without it, all weights train.
  std::optional<std::int64_t> steps{};
  std::optional<double> epochs{};
  std::optional<std::int64_t> batch{};
  std::optional<std::int64_t> seq{};
  std::optional<std::int64_t> tokens_per_step{};
  std::optional<double> lr{};
  std::optional<std::int64_t> warmup{};
  std::optional<double> weight_decay{};
  std::optional<std::int64_t> val_every{};
  std::optional<std::int64_t> save_every{};
  std::optional<std::int64_t> seed{};
  std::optional<DeviceChoice> device{};
  std::optional<PrecisionChoice> precision{};

  /// Any other flags with their values, such as {{"--optimizer", {"muon"}}, {"--rslora", {}}}.
  std::map<std::string, std::vector<std::string>> flags{};

  std::string objective{};  ///< Such as "kto". The data and the members below imply most.
  std::optional<double> beta{};
  std::string teacher{};
  std::vector<std::string> rewards{};  ///< Such as "number" or "length:200*0.5".
  /// Each is added to `rewards` with a weight of 1, unless those have it as "function:NAME*WEIGHT".
  std::vector<RewardFunction> reward_functions{};
};

struct TrainStep {
  std::int64_t step = 0;  ///< Counted from 1.
  double loss = 0;
  double grad_norm = 0;  ///< Before clipping.
  double lr = 0;
  double tokens_per_second = 0;
  std::optional<double> val_loss{};  ///< If the model was validated after this step.
  /// All numbers of its line in metrics.jsonl, such as "reward" and "margin".
  std::map<std::string, double> metrics{};
};

struct TrainResult {
  struct Best {
    std::string model{};
    std::int64_t step = 0;
    double val_loss = 0;
  };

  std::string model{};  ///< The folder of the last checkpoint, which `Model` opens.
  std::int64_t steps = 0;
  double loss = 0;
  std::optional<double> val_loss{};
  std::optional<Best>
      best{};            ///< The model with the lowest validation loss, or the highest reward.
  bool stopped = false;  ///< The callback ended the run early. It can be resumed.
  std::string sample{};
  std::optional<double> step_milliseconds{};  ///< The median. Empty if no step was left to take.
  std::int64_t memory_bytes = 0;
};

/// Is called after each step. Returning false saves a checkpoint and ends the run. A GPU has begun
/// the next step by then, and finishes it. If it throws, the run is saved in the same way first.
using StepCallback = std::function<bool(const TrainStep&)>;

/// One run, in this process and on one device.
class Trainer {
 public:
  /// Checks the settings, reads the data and works out the defaults. It loads no weights yet.
  explicit Trainer(const TrainSettings& settings);
  Trainer(Trainer&&) noexcept;
  Trainer& operator=(Trainer&&) noexcept;
  ~Trainer();

  /// The step that the run will end with.
  [[nodiscard]] std::int64_t steps() const;
  /// The lines that `--dry-run` prints, on the model, the data, the steps and the memory.
  [[nodiscard]] std::string overview() const;

  /// Takes the steps that are left, and then gives up the device's memory and the run directory.
  /// Nothing else can be called afterwards.
  TrainResult train(const StepCallback& on_step = {});

 private:
  struct State;
  [[nodiscard]] const State& state() const;

  std::unique_ptr<State> state_;
};

}  // namespace kiln::lm
