#include "train/trainer.h"

#include <algorithm>
#include <cmath>
#include <fstream>

#include "infer/evaluate.h"
#include "infer/sample.h"
#include "io/checkpoint.h"
#include "io/json.h"
#include "train/progress.h"

namespace kiln {
namespace {

constexpr int kMaxSkippedInARow = 5;

std::vector<int32_t> sample_after(const TrainingRun& run, Ops& op, const Weights& weights) {
  if (run.sample_tokens == 0) return {};
  // The validation text's opening is a prompt that the model knows how to go on from.
  constexpr int64_t kPromptTokens = 8;
  constexpr float kTemperature = 0.7F;
  std::vector<int32_t> prompt(std::min(kPromptTokens, run.validation.size()));
  run.validation.read(0, prompt);
  const std::vector<int32_t> more =
      sample(op, weights, prompt,
             {run.sample_tokens, run.step.seq,
              std::min(run.tokenizer.vocab(), weights.config.vocab), kTemperature, run.step.seed});
  prompt.insert(prompt.end(), more.begin(), more.end());
  return prompt;
}

/// Returns the path of its metrics.
Path start_run_directory(const Path& out) {
  constexpr int kFormatVersion = 1;
  make_folder(out);
  write_file(out / "run.json",
             to_line({{"format", "kiln-run"}, {"version", kFormatVersion}}) + "\n");
  return out / "metrics.jsonl";
}

class Trainer {
 public:
  Trainer(const Compute& compute, const ModelSource& model, const TrainingRun& run)
      : compute_(compute),
        run_(run),
        loader_(run.data, run.step.rows(), run.step.seq, run.step.seed),
        engine_(compute, model.weights(run.step.seed), run.step, run.other_work(run.step)),
        throughput_(compute, model.config(), run.step),
        progress_(throughput_, run.schedule.steps),
        metrics_(start_run_directory(run.out)) {}

  TrainingSummary train() {
    try {
      while (engine_.steps_done() < run_.schedule.steps) run_to(next_pause());
    } catch (const InputError&) {
      // Bad data can show up hours into a run. What was learned until then is still good.
      if (engine_.steps_done() > saved_at_) save();
      throw;
    }
    summary_.median_milliseconds = median(milliseconds_);
    summary_.memory_bytes = memory_in_use(compute_, weights().config, run_.step);
    summary_.sample = run_.tokenizer.decode(sample_after(run_, engine_.ops(), weights()));
    return summary_;
  }

 private:
  [[nodiscard]] const Weights& weights() const { return engine_.state().weights; }

  [[nodiscard]] int64_t next_multiple(int64_t every) const {
    const int64_t steps = run_.schedule.steps;
    return every == 0 ? steps : std::min(steps, (engine_.steps_done() / every + 1) * every);
  }
  [[nodiscard]] int64_t next_pause() const {
    return std::min(next_multiple(run_.val_every), next_multiple(run_.save_every));
  }

  void run_to(int64_t pause) {
    const bool saves = pause == next_multiple(run_.save_every);
    const bool validates = pause == next_multiple(run_.val_every);
    engine_.run(
        pause, [this](int64_t step) { return loader_.rows(step); }, run_.schedule,
        [&](const StepResult& result) {
          // At the pause nothing more is queued, so the weights are this step's.
          if (result.step == pause && saves) save();
          record(result, result.step == pause && validates);
        });
  }

  void record(const StepResult& result, bool validates) {
    Json line{{"step", result.step},
              {"loss", result.loss},
              {"grad_norm", result.grad_norm},
              {"lr", result.learning_rate},
              {"ms", result.milliseconds},
              {"tokens_per_s", throughput_.tokens_per_second(result.milliseconds)}};
    if (validates) {
      line["val_loss"] = summary_.val_loss =
          evaluate(engine_.ops(), weights(), run_.validation, run_.step.batch, run_.step.seq).loss;
    }
    if (!(metrics_ << to_line(line) << '\n' << std::flush)) {
      fail("cannot write {}", (run_.out / "metrics.jsonl").string());
    }
    progress_.show(result, validates ? std::optional(summary_.val_loss) : std::nullopt);
    summary_.loss = result.loss;
    milliseconds_.push_back(result.milliseconds);
    if (milliseconds_.size() == 1) keep_tuning();

    skipped_in_a_row_ = std::isfinite(result.grad_norm) ? 0 : skipped_in_a_row_ + 1;
    if (skipped_in_a_row_ == 0) return;
    progress_.end_line();
    fmt::print(stderr, "step {}: the gradient is not finite, so the update was skipped\n",
               result.step);
    if (skipped_in_a_row_ == kMaxSkippedInARow) {
      fail("training diverged: {} steps in a row were skipped; try a lower --lr",
           skipped_in_a_row_);
    }
  }

  void keep_tuning() const {
    const std::string text = compute_.backend->tuning();
    if (!text.empty()) write_file(run_.out / "tuning.txt", text);
  }

  void save() {
    saved_at_ = engine_.steps_done();
    summary_.model = checkpoint_path(run_.out, saved_at_);
    write_model_folder(engine_.download_weights(), run_.tokenizer, summary_.model);
  }

  const Compute& compute_;
  const TrainingRun& run_;
  Loader loader_;
  Engine engine_;
  Throughput throughput_;
  Progress progress_;
  std::ofstream metrics_;
  TrainingSummary summary_;
  std::vector<double> milliseconds_;
  int64_t saved_at_ = 0;
  int skipped_in_a_row_ = 0;
};

}  // namespace

OtherWork TrainingRun::other_work(const StepSettings& settings) const {
  return [this, settings](Ops& op, const Weights& weights) {
    std::ignore = evaluate(op, weights, validation, settings.batch, settings.seq);
    sample_after(*this, op, weights);
  };
}

TrainingSummary train(const Compute& compute, const ModelSource& model, const TrainingRun& run) {
  return Trainer(compute, model, run).train();
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values.at((values.size() - 1) / 2) + values.at(values.size() / 2)) / 2;
}

int64_t memory_in_use(const Compute& compute, const Config& config, const StepSettings& settings) {
  if (!compute.backend->info().is_gpu) return training_bytes(compute, config, settings);
  const MemoryInfo memory = compute.backend->memory();
  return memory.total - memory.free;
}

}  // namespace kiln
