#include "train/loop/trainer.h"

#include <csignal>

#include "core/statistics.h"
#include "formats/tensorboard.h"
#include "infer/evaluate.h"
#include "infer/hellaswag.h"
#include "system/log.h"
#include "train/loop/best_keeper.h"
#include "train/loop/progress.h"
#include "train/loop/references.h"
#include "train/plan/eval_work.h"
#include "train/plan/overview.h"
#include "train/plan/run_task.h"
#include "train/plan/starting_weights.h"
#include "train/task/dataset_batches.h"
#include "train/task/grpo.h"

namespace kiln {
namespace {

std::string_view reason_for(Skip skip) {
  constexpr std::array<std::string_view, 4> kReasons{"", "not finite", "loss outlier",
                                                     "norm outlier"};
  return kReasons.at(static_cast<std::size_t>(skip));
}

std::string what_is_left_of(const RunDirectory& directory) {
  const std::optional<Path> good = directory.last_good_checkpoint();
  const std::optional<BestModel> best = stored_best_model(directory.path());
  return (good ? "The last good checkpoint is " + good->string() : "There is no good checkpoint") +
         (best ? ", and the best model is in " + best->folder.string() : "");
}

/// The loss before training becomes the first point of the validation curve.
void write_events(const TensorBoardWriter& events, Json line) {
  if (line.contains(kLossBeforeKey)) {
    events.write({{"step", 0}, {"val_loss", line[kLossBeforeKey]}});
    line.erase(kLossBeforeKey);
  }
  events.write(line);
}

/// Validates and samples between steps, and writes the loop's results to the run directory.
class RunCallbacks final : public TrainCallbacks {
 public:
  RunCallbacks(const RunPlan& plan, Engine& engine, const std::optional<RunWriter>& writer,
               const StepListener& listener)
      : plan_(plan),
        engine_(engine),
        writer_(writer),
        listener_(listener),
        keeper_(plan),
        throughput_(plan.compute, weights().config(), plan.step),
        progress_(throughput_, plan.schedule.steps, val_name()) {
    if (plan.group.is_root()) {
      metrics_.emplace(plan.directory.path() / kMetricsName);
      samples_.emplace(plan.directory.path() / kSamplesName);
      events_.emplace(plan.directory.path(), engine.steps_done());
    }
    if (const auto& resumed = plan.directory.resumed()) {
      line_ = resumed->line;
      line_is_unwritten_ = true;
    }
    task_ = open_task_with_references(plan, engine);
    if (const auto& scored = plan.data.scored)
      scorer_ = grpo_task(task_context(plan, plan.step, engine.executor(), weights()), scored->sets,
                          scored->settings);
  }

  TrainingSummary train(const StopCheck& should_stop) {
    const TrainSettings& settings = plan_.settings;
    LoopConfig loop{
        plan_.schedule, {}, {settings.save_every, settings.keep_every}, 60 * settings.save_minutes};
    if (plan_.data.validates()) {
      loop.tasks.push_back({"validation", plan_.val_every, [this](int64_t step) { validate(step); },
                            !plan_.model.is_fresh(), plan_.was_validated});
    }
    if (!plan_.data.hellaswag.empty()) {
      loop.tasks.push_back({"HellaSwag", plan_.val_every, [this](int64_t step) { score(step); }});
    }
    if (plan_.sample_tokens > 0) {
      loop.tasks.push_back(
          {"sampling", settings.sample_every, [this](int64_t step) { sample(step); }});
    }
    bool was_stopped = false;
    const std::unique_ptr<BatchSource> plain =
        task_ ? nullptr : batches_of(plan_.data, engine_.state().batch_share());
    try {
      // The listener stops a run in the same way as Ctrl-C.
      train_loop(engine_, task_ ? *task_ : *plain, *this, loop, plan_.group, [&] {
        if (listener_wants_stop_) return SIGINT;
        return should_stop ? should_stop() : 0;
      });
    } catch (const Interrupted&) {
      if (!listener_wants_stop_) throw;
      was_stopped = true;
    } catch (const Diverged& error) {
      keeper_.finish();
      fail("{}. {}", error.what(), what_is_left_of(plan_.directory));
    }
    keeper_.require_saved();
    warn_if_worse();
    return {line_,
            checkpoint_path(plan_.directory.path(), engine_.steps_done()),
            milliseconds_.empty() ? std::nullopt : std::optional(median(milliseconds_)),
            memory_in_use(plan_.compute, weights().config(), plan_.step),
            sample_,
            find_best_model(plan_.directory.path()),
            was_stopped};
  }

  void report(const StepResult& result) override {
    line_ = {{"step", result.step},
             {"loss", result.loss},
             {"grad_norm", result.grad_norm},
             {"lr", result.learning_rate},
             {"ms", result.milliseconds},
             {"tokens_per_s", throughput_.tokens_per_second(result.milliseconds)}};
    for (const auto& [name, value] : result.metrics) line_[name] = value;
    for (const auto& [name, value] : task_ ? task_->take_metrics(result.step - 1) : Metrics())
      line_[name] = value;
    if (line_.contains("answer_tokens")) {
      const GrpoSettings& grpo = plan_.settings.grpo;
      line_["tokens_per_s"] = line_.value("answer_tokens", 0.0) *
                              static_cast<double>(grpo.prompts * grpo.group) * 1000 /
                              result.milliseconds;
    }
    if (result.step == 1 && starting_loss_) line_[kLossBeforeKey] = *starting_loss_;
    line_is_unwritten_ = true;
    unshown_ = result;
    if (result.skip != Skip::kNo) line_["skipped"] = reason_for(result.skip);
    if (result.skip == Skip::kLossOutlier || result.skip == Skip::kNormOutlier) {
      log_line(
          fmt::format("kiln: step {} was skipped as a {}: the z-scores are {:.1f} for the loss and "
                      "{:.1f} for the norm",
                      result.step, reason_for(result.skip), result.loss_z, result.norm_z));
    }
    milliseconds_.push_back(result.milliseconds);
    if ((milliseconds_.size() == 1 || engine_.state().varies()) && plan_.group.is_root())
      save_tuning();
  }

  void flush_metrics() override {
    if (std::exchange(line_is_unwritten_, false) && metrics_ && events_) {
      metrics_->append(to_line(line_));
      write_events(*events_, line_);
    }
    // A periodic task that fails only gets a warning, and a write that fails must end the run.
    if (const std::string line = std::exchange(unwritten_sample_, {}); !line.empty() && samples_)
      samples_->append(line);
    if (const std::optional<StepResult> result = std::exchange(unshown_, std::nullopt)) {
      progress_.show(*result, line_);
      if (listener_ && !listener_wants_stop_) listener_wants_stop_ = !listener_(line_);
    }
  }

  [[nodiscard]] bool has_ended_early() const override { return has_ended_early_; }

  SnapshotWriter writer() override {
    // A run that goes on from this checkpoint must find the best model before it.
    keeper_.finish();
    // A resumed run repeats the periodic tasks of its first step, so their results are not saved.
    Json line = line_;
    for (const char* key : {"val_loss", "val_loss_by_source", "val_is_trained_on", "val_margin",
                            "val_accuracy", "val_reward", "hellaswag"}) {
      if (line.contains(key)) line.erase(key);
    }
    return [&writer = writer_, line](const Snapshot& snapshot) {
      if (writer) writer->save(snapshot, line);
    };
  }

 private:
  [[nodiscard]] const Weights& weights() const { return engine_.state().weights; }

  [[nodiscard]] std::string_view val_name() const {
    return plan_.data.validates_on_train ? "on trained data" : "val";
  }

  [[nodiscard]] TokenLosses token_losses() const {
    return std::bind_front(&Objective::losses, engine_.state().settings.objective);
  }
  [[nodiscard]] bool has_rewards() const { return !plan_.settings.grpo.rewards.empty(); }

  double loss_on_examples(const ExampleSets& examples, int64_t step) {
    if (!task_)
      return evaluate(engine_.executor(), weights(), examples.validation, plan_.step.batch,
                      plan_.step.seq, plan_.group, token_losses())
          .loss;
    const StepScore score = task_->validate();
    if (step == 0 || score.metrics.empty()) return score.loss;
    std::string shown = fmt::format("step {} | {}", step, val_name());
    for (const auto& [name, value] : score.metrics) {
      line_["val_" + name] = value;
      shown += fmt::format(" | {} {:.3f}", name, value);
    }
    if (!has_rewards()) log_line(shown);
    return score.loss;
  }

  void validate(int64_t step) {
    const std::vector<ValidationSource>& sources = plan_.data.validation_sources;
    double total_weight = 0;
    for (const ValidationSource& source : sources) total_weight += source.weight;
    const std::optional<ExampleSets>& examples = plan_.data.examples;
    double loss = examples ? loss_on_examples(*examples, step) : 0;
    Json by_source = Json::object();
    std::string shown;
    for (const ValidationSource& source : sources) {
      const double own =
          evaluate(engine_.executor(), weights(), source.tokens, plan_.step.batch, plan_.step.seq,
                   plan_.group, plan_.data.document_mask, token_losses())
              .loss;
      loss += source.weight / total_weight * own;
      by_source[source.name] = own;
      shown += fmt::format(" | {} {:.4f}", source.name, own);
    }
    if (sources.size() > 1) {
      log_line(fmt::format("step {} | {} by source{}", step, val_name(), shown));
      if (step > 0) line_["val_loss_by_source"] = by_source;
    }
    if (step == 0)
      log_line(has_rewards() ? fmt::format("before training | {} reward {:.4f}", val_name(), -loss)
                             : fmt::format("before training | {} {:.4f}", val_name(), loss));
    if (step > 0) line_["val_loss"] = loss;
    if (step > 0 && plan_.data.validates_on_train) line_["val_is_trained_on"] = true;
    require_finite_validation(loss, step);
    if (step == 0) starting_loss_ = loss;
    const double rank = scorer_ ? -score_answers(step) : loss;
    if (step == 0) return;
    keeper_.add(engine_, rank);
    has_ended_early_ = step < plan_.schedule.steps && plan_.stops_early(keeper_.best(), step);
    if (has_ended_early_) {
      log_line(
          fmt::format("step {} | stopping early: the last {} validation(s) found no better model",
                      step, plan_.settings.early_stopping.value_or(0)));
    }
  }

  /// Returns the mean of --val-reward.
  double score_answers(int64_t step) {
    const double reward = -scorer_->validate().loss;
    if (step > 0) line_["val_reward"] = reward;
    if (step == 0) log_line(fmt::format("before training | {} reward {:.4f}", val_name(), reward));
    return reward;
  }

  void warn_if_worse() const {
    constexpr double kNoticeable = 0.01;
    const std::optional<BestModel>& best = keeper_.best();
    if (!best || plan_.data.validates_on_train || plan_.follows_reward()) return;
    if (const double last = line_.value("val_loss", 0.0); last > best->val_loss + kNoticeable) {
      log_line(fmt::format(
          "kiln: warning: the validation loss rose from {:.4f} at step {} to {:.4f}, so "
          "the last model may be overfitted",
          best->val_loss, best->step, last));
    }
    if (starting_loss_ && *starting_loss_ < best->val_loss)
      log_line("kiln: warning: the validation loss was lowest before training");
  }

  void score(int64_t step) {
    const double accuracy =
        score_hellaswag(engine_.executor(), weights(), plan_.data.hellaswag, plan_.group)
            .accuracy();
    line_["hellaswag"] = accuracy;
    log_line(fmt::format("step {} | HellaSwag {:.4f}", step, accuracy));
  }

  void sample(int64_t step) {
    if (!samples_) return;
    const TextSample made = write_sample(plan_, engine_.executor(), weights());
    sample_ = made.text;
    Json line{{"step", step}, {"text", made.text}, {"prompt", made.prompt}};
    if (!made.expected.empty()) line["expected"] = made.expected;
    unwritten_sample_ = to_line(line);
    if (step < plan_.schedule.steps && !has_ended_early_)
      log_line(fmt::format("step {} | sample:\n{}", step, sample_));
  }

  void save_tuning() {
    const std::string text = plan_.compute.backend->tuning();
    if (text != std::exchange(saved_tuning_, text))
      write_file(plan_.directory.path() / kTuningName, text);
  }

  const RunPlan& plan_;
  Engine& engine_;
  const std::optional<RunWriter>& writer_;
  const StepListener& listener_;
  bool listener_wants_stop_ = false;
  BestKeeper keeper_;
  std::unique_ptr<Task> task_;
  std::unique_ptr<Task> scorer_;  ///< Only validates, for --val-reward.
  std::string saved_tuning_;
  std::optional<double> starting_loss_;
  bool has_ended_early_ = false;
  Throughput throughput_;
  Progress progress_;
  std::optional<LogFile> metrics_, samples_;  ///< Only rank 0 opens the logs and the events.
  std::optional<TensorBoardWriter> events_;
  Json line_;  ///< The latest step's metrics. Periodic tasks add to it before it is written.
  bool line_is_unwritten_ = false;
  std::optional<StepResult> unshown_;
  std::vector<double> milliseconds_;
  std::string sample_;
  std::string unwritten_sample_;  ///< Its line for samples.jsonl.
};

}  // namespace

Trainer::Trainer(const RunPlan& plan) : plan_(plan) {
  const auto& resumed = plan.directory.resumed();
  if (resumed && plan.is_finished) {
    const int64_t done = resumed->snapshot.steps;
    log_line(fmt::format("The run in {} is already finished, at step {}",
                         plan.directory.path().string(), done));
    finished_ = {.last_line = plan.directory.validated_line().value_or(resumed->line),
                 .model = resumed->folder,
                 .best = find_best_model(plan.directory.path())};
    return;
  }
  log_line(overview_of(plan));
  Engine& engine =
      engine_.emplace(plan.compute, starting_weights(plan), plan.step, eval_work(plan, plan.step));
  if (resumed) engine.restore(resumed->snapshot);
  if (plan.group.is_root()) writer_.emplace(plan);
}

TrainingSummary Trainer::train(const StopCheck& should_stop, const StepListener& listener) {
  return engine_ ? RunCallbacks(plan_, *engine_, writer_, listener).train(should_stop) : finished_;
}

int64_t memory_in_use(const Compute& compute, const Config& config, const StepSettings& settings) {
  if (!compute.backend->info().is_gpu) return training_bytes(compute, config, settings);
  const MemoryInfo memory = compute.backend->memory();
  return memory.total - memory.free;
}

}  // namespace kiln
