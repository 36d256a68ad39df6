#include "train/trainer.h"

#include "core/statistics.h"
#include "data/example_loader.h"
#include "data/loader.h"
#include "infer/evaluate.h"
#include "infer/hellaswag.h"
#include "system/log.h"
#include "train/overview.h"
#include "train/progress.h"
#include "train/starting_weights.h"

namespace kiln {
namespace {

std::string_view reason_for(Skip skip) {
  constexpr std::array<std::string_view, 4> kReasons{"", "not finite", "loss outlier",
                                                     "norm outlier"};
  return kReasons.at(static_cast<std::size_t>(skip));
}

Span own_rows(const TrainingState& state) {
  const int64_t batch = state.settings.batch;
  return {state.own_batches.first * batch, state.own_batches.count * batch};
}

/// Feeds the loop from the plan's data, and writes its results to the run directory.
class RunCallbacks final : public TrainCallbacks {
 public:
  RunCallbacks(const RunPlan& plan, Engine& engine)
      : plan_(plan),
        engine_(engine),

        throughput_(plan.compute, weights().config(), plan.step),
        progress_(throughput_, plan.schedule.steps) {
    const StepSettings& step = plan.step;
    if (plan.data.examples) {
      examples_.emplace(plan.data.examples->train, step.rows(), step.seq, step.seed);
    } else {
      text_.emplace(plan.data.mixture, step.rows(), step.seq, step.seed, own_rows(engine.state()));
    }
    if (plan.group.is_root()) {
      metrics_.emplace(plan.directory.path() / kMetricsName);
      samples_.emplace(plan.directory.path() / kSamplesName);
    }
    if (const auto& resumed = plan.directory.resumed()) {
      line_ = resumed->line;
      line_is_unwritten_ = true;
    }
  }

  TrainingSummary train(const StopCheck& should_stop) {
    const TrainSettings& settings = plan_.settings;
    LoopConfig loop{
        plan_.schedule, {}, {settings.save_every, settings.keep_every}, 60 * settings.save_minutes};
    loop.tasks.push_back({"validation", plan_.val_every, [this](int64_t step) { validate(step); },
                          !plan_.model.is_fresh()});
    if (!plan_.data.hellaswag.empty()) {
      loop.tasks.push_back({"HellaSwag", plan_.val_every, [this](int64_t step) { score(step); }});
    }
    if (plan_.sample_tokens > 0) {
      loop.tasks.push_back(
          {"sampling", settings.sample_every, [this](int64_t step) { sample(step); }});
    }
    train_loop(engine_, *this, loop, plan_.group, should_stop);
    return {line_, checkpoint_path(plan_.directory.path(), engine_.steps_done()),
            milliseconds_.empty() ? std::nullopt : std::optional(median(milliseconds_)),
            memory_in_use(plan_.compute, weights().config(), plan_.step), sample_};
  }

  Batch rows(int64_t step) override {
    if (examples_) return examples_->batch(step);
    return text_ ? Batch::of_rows(text_->rows(step)) : Batch();
  }

  void report(const StepResult& result) override {
    line_ = {{"step", result.step},
             {"loss", result.loss},
             {"grad_norm", result.grad_norm},
             {"lr", result.learning_rate},
             {"ms", result.milliseconds},
             {"tokens_per_s", throughput_.tokens_per_second(result.milliseconds)}};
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
    if (milliseconds_.size() == 1 && plan_.group.is_root()) save_tuning();
  }

  void flush_metrics() override {
    if (std::exchange(line_is_unwritten_, false) && metrics_) metrics_->append(to_line(line_));
    if (const std::optional<StepResult> result = std::exchange(unshown_, std::nullopt)) {
      progress_.show(*result, line_.contains("val_loss") ? std::optional<double>(line_["val_loss"])
                                                         : std::nullopt);
    }
  }

  SnapshotWriter writer() override {
    // A resumed run repeats the periodic tasks of its first step, so their results are not saved.
    Json line = line_;
    for (const char* key : {"val_loss", "val_loss_by_source", "hellaswag"}) {
      if (line.contains(key)) line.erase(key);
    }
    return [&plan = plan_, line](const Snapshot& snapshot) {
      const Tokenizer& tokenizer = plan.data.tokenizer;
      // A chat template writes the start token itself.
      const bool is_chat = plan.data.examples && !tokenizer.chat_templates().empty();
      plan.directory.save(
          snapshot, line, is_chat ? tokenizer : tokenizer.for_trained_model(),
          snapshot.config().lora ? plan.model.adapter_base(plan.step.seed) : AdapterBase(),
          {plan.settings.keep, plan.settings.keep_every});
    };
  }

 private:
  [[nodiscard]] const Weights& weights() const { return engine_.state().weights; }

  void validate(int64_t step) {
    const std::vector<ValidationSource>& sources = plan_.data.validation_sources;
    double total_weight = 0;
    for (const ValidationSource& source : sources) total_weight += source.weight;
    const std::optional<RunExamples>& examples = plan_.data.examples;
    double loss = examples ? evaluate(engine_.executor(), weights(), examples->validation,
                                      plan_.step.batch, plan_.step.seq, plan_.group)
                                 .loss
                           : 0;
    Json by_source = Json::object();
    std::string shown;
    for (const ValidationSource& source : sources) {
      const double own = evaluate(engine_.executor(), weights(), source.tokens, plan_.step.batch,
                                  plan_.step.seq, plan_.group)
                             .loss;
      loss += source.weight / total_weight * own;
      by_source[source.name] = own;
      shown += fmt::format(" | {} {:.4f}", source.name, own);
    }
    if (sources.size() > 1) {
      log_line(fmt::format("step {} | val by source{}", step, shown));
      if (step > 0) line_["val_loss_by_source"] = by_source;
    }
    if (step == 0) log_line(fmt::format("before training | val {:.4f}", loss));
    if (step > 0) line_["val_loss"] = loss;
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
    sample_ = plan_.sample(engine_.executor(), weights());
    samples_->append(to_line({{"step", step}, {"text", sample_}}));
    if (step < plan_.schedule.steps) log_line(fmt::format("step {} | sample:\n{}", step, sample_));
  }

  void save_tuning() const {
    const std::string text = plan_.compute.backend->tuning();
    if (!text.empty()) write_file(plan_.directory.path() / kTuningName, text);
  }

  const RunPlan& plan_;
  Engine& engine_;
  std::optional<Loader> text_;  ///< There is either this or the next.
  std::optional<ExampleLoader> examples_;
  Throughput throughput_;
  Progress progress_;
  std::optional<LogFile> metrics_, samples_;  ///< Only rank 0 opens these.
  Json line_;  ///< The latest step's metrics. Periodic tasks add to it before it is written.
  bool line_is_unwritten_ = false;
  std::optional<StepResult> unshown_;
  std::vector<double> milliseconds_;
  std::string sample_;
};

}  // namespace

Trainer::Trainer(RunPlan& plan) : plan_(plan) {
  const auto& resumed = plan.directory.resumed();
  const int64_t done = resumed ? resumed->snapshot.steps : 0;
  // A run that stopped between its last checkpoint and its last validation is not finished yet.
  const std::optional<Json> line =
      done >= plan.schedule.steps ? plan.directory.validated_line() : std::nullopt;
  if (plan.group.gather(line.has_value())[0]) {
    log_line(fmt::format("The run in {} is already finished, at step {}",
                         plan.directory.path().string(), done));
    finished_ = {line.value_or(Json()), checkpoint_path(plan.directory.path(), done)};
    return;
  }
  log_line(overview_of(plan));
  Engine& engine =
      engine_.emplace(plan.compute, starting_weights(plan), plan.step, plan.other_work(plan.step));
  if (resumed) engine.restore(resumed->snapshot);
  if (plan.group.is_root()) plan.directory.begin(plan.stored);
}

TrainingSummary Trainer::train(const StopCheck& should_stop) {
  return engine_ ? RunCallbacks(plan_, *engine_).train(should_stop) : finished_;
}

int64_t memory_in_use(const Compute& compute, const Config& config, const StepSettings& settings) {
  if (!compute.backend->info().is_gpu) return training_bytes(compute, config, settings);
  const MemoryInfo memory = compute.backend->memory();
  return memory.total - memory.free;
}

}  // namespace kiln
