#include "train/trainer.h"

#include <algorithm>

#include "core/host_tensor.h"
#include "infer/evaluate.h"
#include "infer/generate.h"
#include "infer/hellaswag.h"
#include "system/log.h"
#include "system/progress_counter.h"
#include "system/utf8.h"
#include "train/progress.h"

namespace kiln {
namespace {

std::string sample_of(const TrainingRun& run, Ops& op, const Weights& weights) {
  // The validation text's opening is a prompt that the model knows how to go on from.
  constexpr int64_t kPromptTokens = 8;
  constexpr Sampling kSampling{0.7F};
  std::vector<int32_t> prompt(std::min(kPromptTokens, run.validation.size()));
  run.validation.read(0, prompt);
  const Generation generation = generate(
      op, weights, prompt,
      {run.sample_tokens, run.step.seq, std::min(run.tokenizer.vocab(), weights.config.vocab),
       kSampling, seeded_draws(run.step.seed)},
      [](int64_t, auto) { note_progress(); });
  if (op.options().dry) return {};
  return repaired_utf8(run.tokenizer.decode(prompt) + run.tokenizer.decode(generation.samples[0]));
}

std::string_view reason_for(Skip skip) {
  constexpr std::array<std::string_view, 4> kReasons{"", "not finite", "loss outlier",
                                                     "norm outlier"};
  return kReasons.at(static_cast<std::size_t>(skip));
}

Span own_rows(const TrainingState& state) {
  const int64_t batch = state.settings.batch;
  return {state.own_batches.first * batch, state.own_batches.count * batch};
}

Weights starting_weights(const ModelSource& model, const TrainingRun& run,
                         const RunDirectory& directory) {
  if (const auto& resumed = directory.resumed())
    return resumed->snapshot.part(Snapshot::Part::kMaster);
  Weights weights = model.weights(run.step.seed);
  // Fresh ones follow from the shape and the seed.
  if (run.group.ranks() > 1 && !model.is_fresh()) {
    run.group.require_same(
        {{"the starting weights (--model)",
          fmt::format("the checksum {:08x}", crc32_of(bytes_of(elements<float>(weights.flat))))}});
  }
  return weights;
}

class Trainer final : public TrainCallbacks {
 public:
  Trainer(const Compute& compute, Engine& engine, const TrainingRun& run,
          const RunDirectory& directory)
      : compute_(compute),
        engine_(engine),
        run_(run),
        directory_(directory),
        loader_(run.data, run.step.rows(), run.step.seq, run.step.seed, own_rows(engine.state())),
        throughput_(compute, weights().config, run.step),
        progress_(throughput_, run.schedule.steps) {
    if (run.group.is_root()) {
      metrics_.emplace(directory.path() / kMetricsName);
      samples_.emplace(directory.path() / kSamplesName);
    }
    if (const auto& resumed = directory.resumed()) {
      line_ = resumed->line;
      line_is_open_ = true;
    }
  }

  TrainingSummary train(bool starts_trained) {
    LoopConfig loop{
        run_.schedule, {}, {run_.save_every, run_.retention.every}, 60 * run_.save_minutes};
    loop.tasks.push_back(
        {"validation", run_.val_every, [this](int64_t step) { validate(step); }, starts_trained});
    if (!run_.hellaswag.empty()) {
      loop.tasks.push_back({"HellaSwag", run_.val_every, [this](int64_t step) { score(step); }});
    }
    if (run_.sample_tokens > 0) {
      loop.tasks.push_back({"sampling", run_.sample_every, [this](int64_t step) { sample(step); }});
    }
    train_loop(engine_, *this, loop, run_.group);
    return {line_, milliseconds_.empty() ? std::nullopt : std::optional(median(milliseconds_)),
            memory_in_use(compute_, weights().config, run_.step), sample_};
  }

  Tensor rows(int64_t step) override {
    Tensor rows;
    run_.group.all_or_throw([&] { rows = loader_.rows(step); });
    return rows;
  }

  void report(const StepResult& result) override {
    line_ = {{"step", result.step},
             {"loss", result.loss},
             {"grad_norm", result.grad_norm},
             {"lr", result.learning_rate},
             {"ms", result.milliseconds},
             {"tokens_per_s", throughput_.tokens_per_second(result.milliseconds)}};
    line_is_open_ = true;
    unshown_ = result;
    if (result.skip != Skip::kNo) line_["skipped"] = reason_for(result.skip);
    if (result.skip == Skip::kLossOutlier || result.skip == Skip::kNormOutlier) {
      log_line(
          fmt::format("kiln: step {} was skipped as a {}: the z-scores are {:.1f} for the loss and "
                      "{:.1f} for the norm",
                      result.step, reason_for(result.skip), result.loss_z, result.norm_z));
    }
    milliseconds_.push_back(result.milliseconds);
    if (milliseconds_.size() == 1 && run_.group.is_root()) keep_tuning();
  }

  void flush_metrics() override {
    if (std::exchange(line_is_open_, false) && metrics_) metrics_->append(to_line(line_));
    if (const std::optional<StepResult> result = std::exchange(unshown_, std::nullopt)) {
      progress_.show(*result, line_.contains("val_loss") ? std::optional<double>(line_["val_loss"])
                                                         : std::nullopt);
    }
  }

  SnapshotWriter writer() override {
    Json line = line_;
    for (const char* of_a_chore : {"val_loss", "hellaswag"}) {
      if (line.contains(of_a_chore)) line.erase(of_a_chore);
    }
    return [&run = run_, &directory = directory_, line](const Snapshot& snapshot) {
      directory.save(snapshot, line, run.tokenizer, run.retention);
    };
  }

 private:
  [[nodiscard]] const Weights& weights() const { return engine_.state().weights; }

  void validate(int64_t step) {
    const double loss = evaluate(engine_.ops(), weights(), run_.validation, run_.step.batch,
                                 run_.step.seq, run_.group)
                            .loss;
    if (step == 0) log_line(fmt::format("before training | val {:.4f}", loss));
    if (step > 0) line_["val_loss"] = loss;
  }

  void score(int64_t step) {
    const double accuracy =
        score_hellaswag(engine_.ops(), weights(), run_.hellaswag, run_.group).accuracy();
    line_["hellaswag"] = accuracy;
    log_line(fmt::format("step {} | HellaSwag {:.4f}", step, accuracy));
  }

  void sample(int64_t step) {
    if (!samples_) return;
    sample_ = sample_of(run_, engine_.ops(), weights());
    samples_->append(to_line({{"step", step}, {"text", sample_}}));
    if (step < run_.schedule.steps) log_line(fmt::format("step {} | sample:\n{}", step, sample_));
  }

  void keep_tuning() const {
    const std::string text = compute_.backend->tuning();
    if (!text.empty()) write_file(directory_.path() / kTuningName, text);
  }

  const Compute& compute_;
  Engine& engine_;
  const TrainingRun& run_;
  const RunDirectory& directory_;
  Loader loader_;
  Throughput throughput_;
  Progress progress_;
  std::optional<LogFile> metrics_, samples_;  ///< Rank 0's.
  Json line_;  ///< The latest step's, which stays open for what its chores add.
  bool line_is_open_ = false;
  std::optional<StepResult> unshown_;
  std::vector<double> milliseconds_;
  std::string sample_;
};

}  // namespace

OtherWork TrainingRun::other_work(const StepSettings& sizes) const {
  return [this, sizes](Ops& op, const Weights& weights) {
    std::ignore = evaluate(op, weights, validation, sizes.batch, sizes.seq, group);
    std::ignore = score_hellaswag(op, weights, hellaswag, group);
    if (sample_tokens > 0) sample_of(*this, op, weights);
  };
}

TrainingSummary train(const Compute& compute, const ModelSource& model, const TrainingRun& run,
                      RunDirectory& directory) {
  const auto& resumed = directory.resumed();
  Engine engine(compute, starting_weights(model, run, directory), run.step,
                run.other_work(run.step));
  if (resumed) engine.restore(resumed->snapshot);
  if (run.group.is_root()) directory.begin(run.settings);
  return Trainer(compute, engine, run, directory).train(!model.is_fresh());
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
