#include "llmc/train.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/check.h"
#include "core/host_tensor.h"
#include "infer/evaluate.h"
#include "infer/generate.h"
#include "infer/hellaswag.h"
#include "system/log.h"
#include "system/progress_counter.h"
#include "train/loop/progress.h"
#include "train/plan/fit_batch.h"

namespace kiln::llmc {
namespace {

double validation_loss(const Inputs& inputs, Executor& executor, const Weights& weights) {
  const Options& options = inputs.options;
  const distributed::ProcessGroup& group = inputs.group;
  const int64_t sample = options.batch * options.seq;
  const int64_t round = sample * group.ranks();
  double total = 0;
  if (inputs.val_shards.front().size() <= round) {
    // The data is too short to give each rank a batch, so all of it is evaluated.
    for (const TokenStream& shard : inputs.val_shards) {
      total += evaluate(executor, weights, shard, options.batch, options.seq, group).loss *
               static_cast<double>(shard.size() - 1);
    }
    return total /
           static_cast<double>(total_tokens(inputs.val_shards) - std::ssize(inputs.val_shards));
  }
  const Tensor tokens = host_tensor({options.batch, options.seq}, DType::kI32);
  const Tensor targets = host_tensor(tokens.shape(), DType::kI32);
  if (executor.dry()) {
    std::ignore = losses_of(executor, weights, {tokens, targets});
    return 0;
  }
  const int64_t batches =
      options.val_batches > 0 ? options.val_batches : total_tokens(inputs.val_shards) / round;
  group.all_or_throw([&] {
    SampleLoader loader(inputs.val_shards, sample, false, group.rank(), group.ranks());

    for (int64_t batch = 0; batch < batches; ++batch) {
      loader.next(tokens, targets);
      const Tensor losses = losses_of(executor, weights, {tokens, targets});
      total = std::accumulate(losses.as<float>(), losses.as<float>() + sample, total);
      note_progress();
    }
  });
  return group.sum(total) / static_cast<double>(batches * round);
}

std::string sample_text(const Inputs& inputs, Executor& executor, const Weights& weights) {
  const int64_t count = inputs.options.sample_length - 1;
  if (count < 1) return "";
  const Tokenizer& tokenizer = inputs.tokenizer;
  const std::array prompt{
      std::min(tokenizer.end_of_text(), static_cast<int32_t>(inputs.config.vocab - 1))};
  // `generate` asks for its random numbers in order, so they are the ones that llm.c would draw.
  Xorshift random{1337};
  const Generation generation = generate(executor, weights, prompt,
                                         {count,
                                          inputs.options.seq,
                                          inputs.config.vocab,
                                          {},
                                          [&](int64_t, int64_t) { return random.uniform(); }},
                                         [](int64_t, auto) { note_progress(); });
  if (executor.dry()) return "";
  std::string text;
  for (const int32_t token : generation.samples[0]) {
    const std::string bytes = tokenizer.decode({&token, 1});
    const auto first = static_cast<unsigned char>(bytes[0]);
    if (bytes.size() > 1 || isprint(first) != 0 || isspace(first) != 0) text += bytes;
  }
  return text;
}

StepSettings fitted_settings(const Compute& compute, const Inputs& inputs, const EvalWork& eval) {
  const Options& options = inputs.options;
  StepSettings settings{.batch = options.batch,
                        .seq = options.seq,
                        .micro_batches = options.tokens_per_step / (options.batch * options.seq)};
  settings.adamw.weight_decay = static_cast<float>(options.weight_decay);
  settings.outliers = {static_cast<float>(options.loss_z), static_cast<float>(options.norm_z)};
  // A state file without master weights has only the rounded ones. For a run to resume exactly from
  // it, LayerNorm must use those too.
  settings.fp32_norms = options.master_weights != 0;
  check_step_size(settings.batch, settings.seq, settings.tokens(), {"-b", "-t", "-d"});
  check_parameters_fit(compute, inputs.config,
                       {usable_bytes(*compute.backend), [&](int64_t needed) {
                          return describe_shortfall(*compute.backend, needed);
                        }});
  // Recomputation does not change the results, so -r 1 and -r 2 both take the lowest level that
  // fits.
  int64_t needed = 0;
  for (const Recompute level :
       {Recompute::kNone, Recompute::kNorms, Recompute::kMlp, Recompute::kBlock}) {
    settings.recompute = level;
    needed = training_bytes(compute, inputs.config, settings, eval);
    if (needed <= usable_by_rank(*compute.backend, inputs.group)) return settings;
    if (options.recompute == 0) break;
  }
  reject("this run {}; try a smaller -b with the same -d{}",
         describe_rank_shortfall(*compute.backend, inputs.group, needed),
         options.recompute == 0 ? ", or -r 1" : "");
}

/// Rows in the order of llm.c's loader.
class LlmcBatches final : public BatchSource {
 public:
  LlmcBatches(SampleLoader& loader, const Inputs& inputs)
      : loader_(loader),
        options_(inputs.options),
        group_(inputs.group),
        rows_(
            host_tensor({2, options_.tokens_per_step / options_.seq, options_.seq}, DType::kI32)) {}

  Batch batch(int64_t /*step*/) override {
    if (options_.overfit != 0) loader_.rewind();
    const auto own = [&](int64_t half) {
      const int64_t count = rows_.shape()[1] / group_.ranks();
      return rows_.matrix().slice(half * rows_.shape()[1] + group_.rank() * count, count);
    };
    loader_.next(own(0), own(1));
    return Batch::of_rows(rows_);
  }

  /// A checkpoint stores the loader's position, which must not be ahead of the steps taken.
  void take_back() override { loader_.take_back(); }

 private:
  SampleLoader& loader_;
  const Options& options_;
  const distributed::ProcessGroup& group_;
  Tensor rows_;
};

class LlmcCallbacks final : public TrainCallbacks {
 public:
  LlmcCallbacks(const Compute& compute, Engine& engine, Inputs& inputs, SampleLoader loader,
                std::function<std::string()> gpu_load)
      : engine_(engine),
        inputs_(inputs),
        options_(inputs.options),
        group_(inputs.group),
        loader_(std::move(loader)),
        gpu_load_(std::move(gpu_load)),
        bookmark_(inputs.resumed ? inputs.resumed->bookmark : Bookmark::at_start(group_.rank())),
        throughput_(compute, inputs.config, engine.state().settings),
        log_(inputs.open_log()) {
    // llm.c counts the padding among the parameters.
    throughput_.flops_per_token +=
        6 * static_cast<double>((inputs.config.padded_vocab() - inputs.config.vocab) *
                                inputs.config.channels);
  }

  void train(const StopCheck& should_stop) {
    const Decay decay = decay_named(options_.schedule).value_or(Decay::kCosine);
    LoopConfig loop{{decay, options_.learning_rate, options_.final_fraction,
                     decay == Decay::kConstant ? 0 : options_.warmup, inputs_.steps}};
    loop.save_every = {options_.save_every};
    loop.save_at_end = options_.save_every > 0;
    if (!inputs_.val_shards.empty())
      loop.tasks.push_back(
          {"validation", options_.val_every, [this](int64_t step) { validate(step); }, true});
    if (!inputs_.hellaswag.empty())
      loop.tasks.push_back(
          {"HellaSwag", options_.val_every, [this](int64_t step) { score(step); }});
    if (options_.sample_every > 0)
      loop.tasks.push_back({"sampling", options_.sample_every, [this](int64_t) { sample(); }});
    LlmcBatches batches(loader_, inputs_);
    train_loop(engine_, batches, *this, loop, group_, should_stop);
    print(fmt::format(
        "total average iteration time: {:f} ms",
        timed_steps_ > 0 ? total_milliseconds_ / static_cast<double>(timed_steps_) : 0));
  }

  void report(const StepResult& result) override {
    if (result.skip == Skip::kLossOutlier)
      print(fmt::format("skipping update due to loss z-score of {:f}", result.loss_z));
    if (result.skip == Skip::kNormOutlier)
      print(fmt::format("skipping update due to grad z-score of {:f}", result.norm_z));
    print(fmt::format(
        "step {:4}/{} | loss {:7.6f} ({:+.2f}z)| norm {:6.4f} ({:+.2f}z)| lr {:.2e} | {:.2f} ms | "
        "{:.1f}% bf16 MFU | {:.0f} tok/s",
        result.step, inputs_.steps, result.loss, result.loss_z, result.grad_norm, result.norm_z,
        result.learning_rate, result.milliseconds,
        100 * throughput_.mfu(result.milliseconds).value_or(-1), smoothed_rate(result)));
    if (options_.gpu_log_every > 0 && result.step % options_.gpu_log_every == 0)
      print(fmt::format("{:18}{}", "", gpu_load_()));
    log(fmt::format("s:{} trl:{:.4f} lr:{:.6f} norm:{:.2f}", result.step - 1, result.loss,
                    result.learning_rate, result.grad_norm));
    advance_rounding(result.skip == Skip::kNo);
  }

  SnapshotWriter writer() override {
    if (options_.out.empty()) return {};
    bookmark_.loader = loader_.place();
    return [&options = options_, layout = inputs_.layout, log = log_.get(),
            bookmarks = group_.share(bookmark_.packed())](const Snapshot& snapshot) {
      log->sync();  // A resumed run cannot write the earlier steps' lines again.
      write_checkpoint(snapshot, bookmarks, layout, options.out);
      const int64_t old = snapshot.steps - options.keep * options.save_every;
      const bool milestone = options.keep_every > 0 && old % options.keep_every == 0;
      if (old > 0 && old < snapshot.steps && !milestone)
        remove_checkpoint(options.out, old, static_cast<int>(bookmarks.size()));
    };
  }

 private:
  [[nodiscard]] const Weights& weights() const { return engine_.state().weights; }
  /// Ignores write errors, so that a closed pipe does not end the run before it is saved.
  void print(const std::string& line) const {
    if (!group_.is_root()) return;
    std::fwrite((line + "\n").data(), 1, line.size() + 1, stdout);
    std::fflush(stdout);
  }
  void log(const std::string& line) const {
    if (log_) log_->append(line);
  }

  void validate(int64_t step) const {
    const double loss = validation_loss(inputs_, engine_.executor(), weights());
    print(fmt::format("val loss {:f}", loss));
    log(fmt::format("s:{} tel:{:.4f}", step, loss));
    require_finite_validation(loss, step);
  }

  void score(int64_t step) const {
    const Score score = score_hellaswag(engine_.executor(), weights(), inputs_.hellaswag, group_);
    print(fmt::format("HellaSwag: {}/{} = {:f}", score.correct, score.questions, score.accuracy()));
    log(fmt::format("s:{} eval:{:.4f}", step, score.accuracy()));
  }

  void sample() const {
    if (!group_.is_root()) return;
    print(fmt::format("generating:\n---\n{}\n---",
                      sample_text(inputs_, engine_.executor(), weights())));
  }

  /// A moving average, which leaves out the first step.
  double smoothed_rate(const StepResult& result) {
    constexpr double kDecay = 0.95;
    const double rate = throughput_.tokens_per_second(result.milliseconds);
    if (result.step == 1) return rate;
    total_milliseconds_ += result.milliseconds;
    average_rate_ = kDecay * average_rate_ + (1 - kDecay) * rate;
    return average_rate_ / (1 - std::pow(kDecay, ++timed_steps_));
  }

  /// Keeps llm.c's random state for rounding, which its state files store, where llm.c would have
  /// it. llm.c draws once for each of a rank's micro-batches, and once for each of its 16 tensors
  /// in an update.
  void advance_rounding(bool updated) {
    constexpr int kTensors = 16;
    const int64_t own = engine_.state().settings.micro_batches / group_.ranks();
    for (int64_t i = 0; i < own; ++i) bookmark_.rounding.draw();
    if (!updated) return;
    bookmark_.rounding_at_update = bookmark_.rounding;
    for (int i = 0; i < kTensors; ++i) bookmark_.rounding.draw();
  }

  Engine& engine_;
  const Inputs& inputs_;
  const Options& options_;
  const distributed::ProcessGroup& group_;
  SampleLoader loader_;
  std::function<std::string()> gpu_load_;
  Bookmark bookmark_;
  Throughput throughput_;
  std::unique_ptr<LogFile> log_;
  int64_t timed_steps_ = 0;
  double total_milliseconds_ = 0;
  double average_rate_ = 0;
};

SampleLoader open_loader(const Inputs& inputs) {
  const Options& options = inputs.options;
  SampleLoader loader(inputs.train_shards, options.batch * options.seq, options.overfit == 0,
                      inputs.group.rank(), inputs.group.ranks());
  if (inputs.resumed) loader.go_to(inputs.resumed->bookmark.loader, inputs.resumed->source);
  return loader;
}

Engine make_engine(const Compute& compute, Inputs& inputs) {
  const EvalWork eval = [&](Executor& executor, const Weights& weights) {
    if (!inputs.val_shards.empty()) validation_loss(inputs, executor, weights);
    std::ignore = score_hellaswag(executor, weights, inputs.hellaswag, inputs.group);
    if (inputs.options.sample_every > 0) sample_text(inputs, executor, weights);
  };
  const StepSettings settings = fitted_settings(compute, inputs, eval);
  return {compute, inputs.starting_weights(compute.dtype), settings, eval};
}

}  // namespace

Trainer::Trainer(const Compute& compute, Inputs& inputs)
    : compute_(compute),
      inputs_(inputs),
      loader_(open_loader(inputs)),
      engine_(make_engine(compute, inputs)) {
  if (inputs.resumed) engine_.restore(inputs.resumed->snapshot);
  const StepSettings& settings = engine_.state().settings;
  log_line(fmt::format("{} on {}{} in {}: steps {} to {}, of {} × {} × {} tokens",
                       to_string(inputs.config), ranks_of(compute), compute.backend->info().name,
                       to_string(compute.dtype), engine_.steps_done(), inputs.steps,
                       settings.micro_batches, settings.batch, settings.seq));
}

void Trainer::train(const std::function<std::string()>& gpu_load, const StopCheck& should_stop) {
  LlmcCallbacks(compute_, engine_, inputs_, std::move(loader_), gpu_load).train(should_stop);
}

}  // namespace kiln::llmc
