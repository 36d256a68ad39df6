#pragma once

// The commands have flags that the public classes leave out, such as --kernel and --gpus. They
// reach those through here.

#include "infer/batch_generator.h"
#include "kiln/trainer.h"
#include "tokenizer/chat_template.h"
#include "train/trainer.h"

namespace kiln::lm {

struct Tokenizer::State {
  kiln::Tokenizer tokenizer;
  std::optional<Path> template_file{};
  std::string template_kwargs{};  ///< A JSON object, or empty.
};

struct Model::State {
  ModelSource source;
  kiln::Tokenizer tokenizer;
};

struct Trainer::State {
  State(const kiln::TrainSettings& settings, distributed::ProcessGroup group)
      : plan(settings, std::move(group)) {}

  /// Brings the model to the device, unless it is there.
  kiln::Trainer& load() { return loaded ? *loaded : loaded.emplace(plan); }

  RunPlan plan;
  std::optional<kiln::Trainer> loaded;
  StopCheck signal;  ///< A signal that this reports saves the run, and throws `Interrupted`.
};

struct Access {
  [[nodiscard]] static Tokenizer tokenizer(const kiln::Tokenizer& tokenizer);
  [[nodiscard]] static const Model::State& state(const Model& model) { return *model.state_; }
  [[nodiscard]] static Generator generator(const Model& model, const ComputeSettings& compute,
                                           const BatchLimits& limits,
                                           bool ignore_generation_config);
  [[nodiscard]] static Trainer trainer(const kiln::TrainSettings& settings,
                                       const distributed::ProcessGroup& group);
  /// Throws once the trainer has trained.
  [[nodiscard]] static Trainer::State& state(const Trainer& trainer);
};

}  // namespace kiln::lm
