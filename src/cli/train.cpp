#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>

#include "cli/flags.h"
#include "cli/process.h"
#include "data/input.h"
#include "data/paths.h"
#include "system/log.h"
#include "train/progress.h"
#include "train/trainer.h"

namespace kiln::cli {
namespace {

struct TrainFlags {
  StepFlags step;
  ComputeFlags compute;
  std::vector<std::string> val;
  std::string out, hellaswag;
  bool resume = false;
  std::optional<int64_t> steps, warmup, val_every, val_tokens, sample_tokens;
  std::optional<double> lr;
  std::optional<double> muon_lr_factor;
  std::string schedule = "cosine";
  double final_lr_fraction = 0.1;
  AdamWSettings adamw;
  OutlierLimits outliers;
  int64_t sample_every = 0;
  int64_t save_every = 0;
  double save_minutes = 15;
  Retention retention;
  std::optional<int64_t> gpus;
  double rank_timeout = distributed::kDefaultTimeout;

  void declare(Command& command) {
    step.declare(command);
    command.texts("--val", val, "Validation data. Default: the last 5% of --data, up to 1M tokens");
    command.text("--out", out, "The run directory. Default: runs/DATE-TIME");
    command.toggle(
        "--resume", resume,
        "Go on from --out's last checkpoint, if it has one. Flags left out stay as they were");
    command.number("--steps", steps, kPositive,
                   "Default: one pass over the data, or up to three for trained weights");
    command.number("--lr", lr, {0, 1e30},
                   "The peak rate. Default: 6e-4, or 5e-5 for trained weights");
    command.number("--muon-lr-factor", muon_lr_factor, {0, 1e6},
                   "Muon's rate, in multiples of --lr. Default: 8, or 1 for trained weights");
    command.choice("--schedule", schedule, {kDecayNames.begin(), kDecayNames.end()},
                   "What follows the warm-up");
    command.number("--warmup", warmup, kCount, "Steps. Default: 5% of --steps");
    command.number("--final-lr-fraction", final_lr_fraction, {0, 1}, "Where the decay ends");
    command.number("--weight-decay", adamw.weight_decay, {0, 10}, "On matrices and embeddings");
    command.number("--beta1", adamw.beta1, {0, 0.99999F}, "AdamW's decay of the mean");
    command.number("--beta2", adamw.beta2, {0, 0.99999F}, "AdamW's decay of the square");
    command.number("--clip", adamw.clip, {0, 1e9F}, "The largest gradient norm; 0 for no limit");
    command.number("--skip-loss-z", outliers.loss, {0, 1e9F},
                   "Skip a step whose loss has a higher z-score; 0 for none");
    command.number("--skip-norm-z", outliers.norm, {0, 1e9F}, "The same for the gradient's norm");
    command.number("--val-every", val_every, kCount,
                   "Steps; 0 for only at the end. Default: 250, or up to a tenth of --steps for "
                   "trained weights");
    command.number("--val-tokens", val_tokens, kPositive,
                   "The most to validate on. Default: 20 × --batch rows, or 320 for auto");
    command.text("--hellaswag", hellaswag, "Also score this HellaSwag file at each validation");
    command.number("--sample-every", sample_every, kCount, "Steps; 0 for only at the end");
    command.number("--sample-tokens", sample_tokens, {0, 1 << 20},
                   "A sample's length. Default: 256 bytes or 64 tokens");
    command.number("--save-every", save_every, kCount,
                   "Steps; 0 for only by --save-minutes and at the end");
    command.number("--save-minutes", save_minutes, {0, 1e6},
                   "The longest time without a checkpoint; 0 for no limit");
    command.number("--keep", retention.last, kCount, "The latest checkpoints that stay; 0 for all");
    command.number("--keep-every", retention.every, kCount,
                   "Steps between milestones, which are saved and stay");
    command.number("--gpus", gpus, {1, 256},
                   "Start so many ranks on this machine, each on a GPU or else on the CPU");
    command.number("--rank-timeout", rank_timeout, {1, 1e6},
                   "Seconds after which a rank that is missing, silent or stuck ends the run");
    compute.declare(command);
  }

  [[nodiscard]] distributed::Launch launch() const {
    distributed::Launch found = distributed::launch_from_environment();
    if (gpus && found.ranks > 1)
      reject("--gpus starts ranks itself, and this process is already one of {}", found.ranks);
    if (gpus)
      found = {.way = distributed::Launch::Way::kFork,
               .ranks = static_cast<int>(*gpus),
               .shares_output = true};
    found.timeout = rank_timeout;
    for (const std::vector<std::string>* paths : {&step.data, &val}) {
      if (found.ranks > 1 && std::count(paths->begin(), paths->end(), kStdin) > 0)
        reject("{} ranks cannot all read standard input; put the data in a file", found.ranks);
    }
    return found;
  }
};

/// Flags that speak of one start of the program, and not of the run.
constexpr std::array kPassingFlags{"--out",  "--resume", "--json",        "--tuning",
                                   "--help", "--gpus",   "--rank-timeout"};
/// Paths may differ from machine to machine, so ranks compare what they hold instead.
constexpr std::array kPathFlags{"--data", "--val", "--model", "--tokenizer", "--hellaswag"};

distributed::ProcessGroup::Metadata common_flags(FlagValues values) {
  for (const char* flag : kPassingFlags) values.erase(flag);
  for (const char* flag : kPathFlags) values.erase(flag);
  distributed::ProcessGroup::Metadata facts;
  for (const auto& [flag, texts] : values)
    facts.emplace_back(flag, fmt::format("{}", fmt::join(texts, " ")));
  return facts;
}

std::string identity_of(const TokenStream& stream) {
  return fmt::format("{} tokens with the checksum {:08x}", stream.size(), stream.fingerprint());
}

/// Works out a run from its flags.
class Planner {
 public:
  Planner(const TrainFlags& flags, const RunDirectory& directory,
          const distributed::ProcessGroup& group)
      : flags_(flags),
        resumed_(directory.resumed()),
        model_(flags.step.model),
        tuned_(!model_.is_fresh()) {
    run_.group = group;
  }

  [[nodiscard]] const ModelSource& model() const { return model_; }
  [[nodiscard]] TrainingRun& run() { return run_; }

  /// All that can be checked without a device.
  void read_inputs() {
    const std::vector<Path> files = expand_paths(flags_.step.data, "--data");
    const std::vector<Path> val_files = expand_paths(flags_.val, "--val");
    const bool text_questions =
        !flags_.hellaswag.empty() && !is_tokenized_hellaswag(flags_.hellaswag);
    const TokenizerUse use = text_questions
                                 ? TokenizerUse::kEncoding
                                 : use_for(files, use_for(val_files, TokenizerUse::kIds));
    run_.tokenizer = tokenizer(use_for(files, TokenizerUse::kIds), use);
    run_.data = open(files);
    run_.step = flags_.step.settings(model_.config());
    run_.step.adamw = flags_.adamw;
    if (run_.step.muon)
      run_.step.muon->rate_factor =
          static_cast<float>(flags_.muon_lr_factor.value_or(tuned_ ? 1 : 8));
    run_.step.outliers = flags_.outliers;
    if (!flags_.step.seq && tuned_) run_.step.seq = seq_for_fine_tuning();
    split_data(val_files);
    if (!flags_.hellaswag.empty())
      run_.hellaswag = read_hellaswag(flags_.hellaswag, run_.tokenizer, model_.config());
    // Only samples and checkpoints need this, so it waits until the data has proved good.
    if (use == TokenizerUse::kIds) run_.tokenizer = tokenizer(use, TokenizerUse::kSpelling);
    run_.sample_tokens = flags_.sample_tokens.value_or(run_.tokenizer.is_bytes() ? 256 : 64);
    data_identity_ = identity_of(run_.data);
    if (run_.group.ranks() == 1) return;
    run_.group.require_same({{"the model's shape", to_string(model_.config())},
                             {"the data", data_identity_},
                             {"the validation data", identity_of(run_.validation)},
                             {"--hellaswag", identity_of(run_.hellaswag)},
                             {"whether --model is trained", tuned_ ? "yes" : "no"},
                             {"the tokenizer", run_.tokenizer.is_bytes() ? "bytes" : "another"}});
  }

  void fit_to(const Compute& compute) {
    // The batch that comes out depends on the device and the ranks, and the validation set must
    // not.
    constexpr int64_t kRowsForAuto = 16;
    const int64_t val_tokens = flags_.val_tokens.value_or(
        20 * flags_.step.asked_batch().value_or(kRowsForAuto) * run_.step.seq);
    run_.validation = run_.validation.slice(0, std::min(run_.validation.size(), val_tokens + 1));
    run_.step = flags_.step.fit(
        compute, model_.config(), run_.step,
        [&](const StepSettings& step) { return bytes_on(compute, step); }, run_.group);
    if (run_.step.micro_batches % compute.ranks() != 0) {
      notice_once(fmt::format("{} ranks do not divide a step's {} micro-batches, so some will wait",
                              compute.ranks(), run_.step.micro_batches));
    }
    run_.schedule = schedule();
    run_.val_every = flags_.val_every.value_or(
        tuned_ ? std::min<int64_t>(250, ceil_div(run_.schedule.steps, 10)) : 250);
    run_.sample_every = flags_.sample_every;
    run_.save_every = flags_.save_every;
    run_.save_minutes = flags_.save_minutes;
    run_.retention = flags_.retention;
  }

  /// With each default that depends on something else filled in, so that a resumed run has the
  /// same.
  void note_settings(FlagValues values, const Compute& compute) {
    const auto fill = [&](const char* flag, auto value) {
      values[flag] = {fmt::format("{}", value)};
    };
    fill("--seq", run_.step.seq);
    fill("--seed", run_.step.seed);
    fill("--tokens-per-step", run_.step.tokens());
    fill("--steps", run_.schedule.steps);
    fill("--lr", run_.schedule.peak);
    if (run_.step.muon) fill("--muon-lr-factor", run_.step.muon->rate_factor);
    fill("--warmup", run_.schedule.warmup);
    fill("--val-every", run_.val_every);
    fill("--val-tokens", run_.validation.size() - 1);
    for (const char* flag : kPassingFlags) values.erase(flag);
    if (resumed_ && resumed_->settings.flags.contains("--model"))
      values["--model"] = resumed_->settings.flags.at("--model");
    run_.settings = {std::move(values),
                     {{"model shape", to_string(model_.config())},
                      {"data", data_identity_},
                      {"device", fmt::format("{}{} in {}", ranks_of(compute),
                                             compute.backend->info().name, compute.precision())}}};
  }

  [[nodiscard]] int64_t bytes_on(const Compute& compute, const StepSettings& step) const {
    return training_bytes(compute, model_.config(), step, run_.other_work(step));
  }

 private:
  /// A shard decides for GPT-2's tokens, even if the validation data is text.
  Tokenizer tokenizer(TokenizerUse for_data, TokenizerUse use) {
    if (resumed_ && flags_.step.text.tokenizer.empty()) {
      const std::optional<Tokenizer> saved = Tokenizer::saved_in(resumed_->folder);
      model_.set_default_vocab(resumed_->snapshot.config.vocab);
      if (saved && (saved->can_encode() || use != TokenizerUse::kEncoding)) return *saved;
    }
    TextFlags text = flags_.step.text;
    if (text.tokenizer.empty() && for_data == TokenizerUse::kIds && model_.is_fresh() &&
        model_.config().vocab == kGpt2Vocab)
      text.tokenizer = "gpt2";
    return text.tokenizer_for(model_, use);
  }

  [[nodiscard]] TokenStream open(const std::vector<Path>& files) const {
    return {files, run_.tokenizer, model_.config().vocab, flags_.step.text.options()};
  }

  /// A few notes would otherwise make only a row or two, and each step would see them all.
  [[nodiscard]] int64_t seq_for_fine_tuning() const {
    constexpr int64_t kShortest = 64;
    constexpr int64_t kEnoughRows = 64;
    int64_t seq = run_.step.seq;
    while (seq >= 2 * kShortest && run_.data.size() < kEnoughRows * seq) seq /= 2;
    return seq;
  }

  void split_data(const std::vector<Path>& val_files) {
    constexpr int64_t kMostHeldOut = 1 << 20;
    const int64_t size = run_.data.size();
    const int64_t held_out =
        val_files.empty() ? std::clamp<int64_t>(size / 20, 2, kMostHeldOut) : 0;
    if (size - held_out <= run_.step.seq) {
      reject("--data {} has {} tokens; one row of --seq {} needs {}, and {} more are held out",
             flags_.step.data[0], size, run_.step.seq, run_.step.seq + 1, held_out);
    }
    run_.validation =
        val_files.empty() ? run_.data.slice(size - held_out, held_out) : open(val_files);
    run_.data = run_.data.slice(0, size - held_out);
    if (run_.validation.size() < 2)
      reject("--val {} has {} tokens; expected at least 2", flags_.val[0], run_.validation.size());
  }

  [[nodiscard]] Schedule schedule() const {
    constexpr int64_t kEnoughFineTuningSteps = 1000;
    const int64_t pass = ceil_div(run_.data.size() - 1, run_.step.tokens());
    const int64_t steps =
        flags_.steps.value_or(tuned_ ? std::clamp(kEnoughFineTuningSteps, pass, 3 * pass) : pass);
    return {decay_named(flags_.schedule).value_or(Decay::kCosine),
            flags_.lr.value_or(tuned_ ? 5e-5 : 6e-4), flags_.final_lr_fraction,
            flags_.warmup.value_or(steps / 20), steps};
  }

  const TrainFlags& flags_;
  const std::optional<RunDirectory::Resumed>& resumed_;
  ModelSource model_;
  bool tuned_;  ///< The weights have been trained before.
  TrainingRun run_;
  std::string data_identity_;
};

void print_summary(const TrainingSummary& summary, const TrainingRun& run, const Path& out,
                   bool json) {
  if (!run.group.is_root()) return;
  const Json& line = summary.last_line;
  const Json val_loss = line.value("val_loss", Json());
  const std::string model = checkpoint_path(out, line.at("step"));
  if (json) {
    const std::optional<double>& ms = summary.median_milliseconds;
    fmt::print("{}\n",
               to_line({{"steps", line.at("step")},
                        {"loss", line.at("loss")},
                        {"val_loss", val_loss},
                        {"ms", ms ? Json(*ms) : Json()},
                        {"tokens_per_s",
                         ms ? Json(1000 * static_cast<double>(run.step.tokens()) / *ms) : Json()},
                        {"memory_bytes", summary.memory_bytes},
                        {"model", model},
                        {"sample", summary.sample}}));
    return;
  }
  if (val_loss.is_number()) fmt::print("Validation loss {:.4f}. ", val_loss.get<double>());
  fmt::print("The model is in {}\n", model);
  if (!summary.sample.empty())
    fmt::print("Sample{}:\n{}\n", run.tokenizer.has_token_bytes() ? "" : ", as ids",
               summary.sample);
}

void take_flags_from(const RunDirectory::Resumed& resumed, Command& command, TrainFlags& flags) {
  // The checkpoint has the model and its tokenizer, wherever they once came from.
  FlagValues values = resumed.settings.flags;
  values["--model"] = {to_string(resumed.snapshot.config)};
  values.erase("--tokenizer");
  command.fall_back_on(values);
  if (!flags.compute.tuning.empty()) return;
  flags.compute.tuning = resumed.folder.parent_path() / kTuningName;
  flags.compute.tuning_if_it_suits = true;
}

void run_train(TrainFlags& flags, Command& command, const distributed::ProcessGroup& group) {
  if (flags.resume && flags.out.empty()) reject("--resume needs --out, the run's directory");
  RunDirectory directory(
      flags.out.empty() ? fmt::format("runs/{:%Y%m%d-%H%M%S}", fmt::localtime(std::time(nullptr)))
                        : flags.out,
      flags.resume, group.is_root() ? RunDirectory::Access::kWrite : RunDirectory::Access::kRead);
  group.require_same({{"the checkpoint to resume", directory.checkpoint_identity()}});
  const auto& resumed = directory.resumed();
  if (resumed) take_flags_from(*resumed, command, flags);
  group.require_same(common_flags(command.values()));
  if (flags.step.data.empty()) reject("--data is required (see --help)");

  Planner planner(flags, directory, group);
  planner.read_inputs();
  const Compute compute = flags.compute.open(group);
  planner.fit_to(compute);
  planner.note_settings(command.values(), compute);
  const TrainingRun& run = planner.run();
  directory.check_continues(run.settings);

  const int64_t done = resumed ? resumed->snapshot.steps : 0;
  const std::optional<Json> line =
      done >= run.schedule.steps ? directory.settled_line() : std::nullopt;
  if (group.gather(line.has_value())[0]) {
    log_line(fmt::format("The run in {} is already finished, at step {}", directory.path().string(),
                         done));
    print_summary({line.value_or(Json())}, run, directory.path(), flags.compute.json);
    return;
  }
  const Config& config = planner.model().config();
  log_line(fmt::format(
      "{:.4g}M parameters ({}) on {}, using {}\n{} steps of {} × {} × {} tokens, over {} tokens of "
      "data",
      static_cast<double>(config.parameter_count()) / 1e6, to_string(config),
      run.settings.facts.at("device"), format_bytes(planner.bytes_on(compute, run.step)),
      run.schedule.steps, run.step.micro_batches, run.step.batch, run.step.seq, run.data.size()));
  if (resumed) log_line(fmt::format("Resuming from {}", resumed->folder.string()));
  print_summary(train(compute, planner.model(), run, directory), run, directory.path(),
                flags.compute.json);
}

}  // namespace

void add_train(Command& program) {
  const auto flags = std::make_shared<TrainFlags>();
  const auto command = std::make_shared<Command>(program);
  *command = program.add("train", "Train or fine-tune a model", [flags, command] {
    run_as_rank(flags->launch(), [&](const distributed::ProcessGroup& group) {
      run_train(*flags, *command, group);
    });
    return 0;
  });
  flags->declare(*command);
}

}  // namespace kiln::cli
