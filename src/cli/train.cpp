#include <fmt/chrono.h>

#include <algorithm>

#include "cli/flags.h"
#include "core/log.h"
#include "io/checkpoint.h"
#include "io/json.h"
#include "io/paths.h"
#include "train/progress.h"
#include "train/trainer.h"

namespace kiln::cli {
namespace {

const std::vector<std::string>& decay_names() {
  static const std::vector<std::string> names{"cosine", "linear", "wsd", "constant"};
  return names;
}

struct TrainFlags {
  StepFlags step;
  ComputeFlags compute;
  std::vector<std::string> val;
  std::string out;
  std::optional<int64_t> steps, warmup, sample_tokens;
  std::optional<double> lr;
  std::string schedule = "cosine";
  double final_lr_fraction = 0.1;
  std::string optimizer = "adamw";
  AdamWSettings adamw;
  int64_t val_every = 250;
  int64_t val_batches = 20;
  int64_t save_every = 0;

  void declare(Command& command) {
    step.declare(command);
    command.require("--data");
    command.texts("--val", val, "Validation data. Default: the last 5% of --data, up to 1M tokens");
    command.text("--out", out, "A new run directory. Default: runs/DATE-TIME");
    command.number("--steps", steps, kPositive, "Default: one pass over the data");
    command.number("--lr", lr, {0, 10},
                   "The peak rate. Default: 6e-4, or 1e-4 for trained weights");
    command.choice("--schedule", schedule, decay_names(), "What follows the warm-up");
    command.number("--warmup", warmup, kCount, "Steps. Default: 5% of --steps");
    command.number("--final-lr-fraction", final_lr_fraction, {0, 1}, "Where the decay ends");
    command.choice("--optimizer", optimizer, {"adamw"}, "The update rule");
    command.number("--weight-decay", adamw.weight_decay, {0, 10}, "On matrices and embeddings");
    command.number("--beta1", adamw.beta1, {0, 0.99999F}, "AdamW's decay of the mean");
    command.number("--beta2", adamw.beta2, {0, 0.99999F}, "AdamW's decay of the square");
    command.number("--clip", adamw.clip, {0, 1e9F}, "The largest gradient norm; 0 for no limit");
    command.number("--val-every", val_every, kCount, "Steps; 0 for only at the end");
    command.number("--val-batches", val_batches, kExtent, "The most micro-batches to validate on");
    command.number("--save-every", save_every, kCount, "Steps; 0 for only at the end");
    command.number("--sample-tokens", sample_tokens, {0, 1 << 20},
                   "The closing sample's length. Default: 256 bytes or 48 tokens");
    compute.declare(command);
  }
};

Path run_directory(const std::string& out) {
  const Path path =
      out.empty() ? fmt::format("runs/{:%Y%m%d-%H%M%S}", fmt::localtime(std::time(nullptr))) : out;
  if (is_taken(path)) reject("--out {}: it exists and is not an empty folder", path.string());
  return path;
}

void open_data(const TrainFlags& flags, const ModelAndTokenizer& source,
               const std::vector<Path>& files, TrainingRun& run) {
  constexpr int64_t kMostHeldOut = 1 << 20;
  run.data = source.open(files);
  const int64_t size = run.data.size();
  const int64_t held_out = flags.val.empty() ? std::clamp<int64_t>(size / 20, 2, kMostHeldOut) : 0;
  if (size - held_out <= run.step.seq) {
    reject("--data has {} tokens; one row of --seq {} needs {}, and {} more are held out", size,
           run.step.seq, run.step.seq + 1, held_out);
  }
  run.validation = flags.val.empty() ? run.data.slice(size - held_out, held_out)
                                     : source.open(expand_paths(flags.val, "--val"));
  run.data = run.data.slice(0, size - held_out);
  if (run.validation.size() < 2) {
    reject("--val has {} tokens; expected at least 2", run.validation.size());
  }
}

Schedule schedule_for(const TrainFlags& flags, const TrainingRun& run, bool fresh) {
  const int64_t steps = flags.steps.value_or(ceil_div(run.data.size() - 1, run.step.tokens()));
  const auto decay = std::find(decay_names().begin(), decay_names().end(), flags.schedule);
  return {static_cast<Decay>(decay - decay_names().begin()), flags.lr.value_or(fresh ? 6e-4 : 1e-4),
          flags.final_lr_fraction, flags.warmup.value_or(steps / 20), steps};
}

void print_summary(const TrainingSummary& summary, const TrainingRun& run,
                   const Throughput& throughput, bool json) {
  if (json) {
    fmt::print("{}\n",
               to_line({{"steps", run.schedule.steps},
                        {"loss", summary.loss},
                        {"val_loss", summary.val_loss},
                        {"ms", summary.median_milliseconds},
                        {"tokens_per_s", throughput.tokens_per_second(summary.median_milliseconds)},
                        {"memory_bytes", summary.memory_bytes},
                        {"model", summary.model.string()},
                        {"sample", summary.sample}}));
    return;
  }
  fmt::print("Validation loss {:.4f}. The model is in {}\n", summary.val_loss,
             summary.model.string());
  if (summary.sample.empty()) return;
  fmt::print("Sample{}:\n{}\n",
             run.tokenizer.has_spellings() ? "" : " (as ids; --tokenizer FILE would spell them)",
             summary.sample);
}

int run_train(const TrainFlags& flags) {
  const std::vector<Path> files = expand_paths(flags.step.data, "--data");
  const ModelAndTokenizer source(flags.step.model, flags.step.tokenizer, files);
  const Config& config = source.model.config();
  TrainingRun run;
  run.tokenizer = source.tokenizer;
  run.step = flags.step.settings(config);
  run.step.adamw = flags.adamw;
  run.val_every = flags.val_every;
  run.save_every = flags.save_every;
  run.sample_tokens = flags.sample_tokens.value_or(run.tokenizer.is_bytes() ? 256 : 48);
  run.out = run_directory(flags.out);
  open_data(flags, source, files, run);

  const Compute compute = flags.compute.open();
  const auto bytes_for = [&](const StepSettings& step) {
    return training_bytes(compute, config, step, run.other_work(step));
  };
  run.step = flags.step.fit(compute, run.step, bytes_for);
  run.validation = run.validation.slice(
      0, std::min(run.validation.size(), flags.val_batches * run.step.batch * run.step.seq + 1));
  run.schedule = schedule_for(flags, run, source.model.is_fresh());

  fmt::print(stderr,
             "{:.1f}M parameters ({}) on {} in {}, using {}\n"
             "{} steps of {} × {} × {} tokens, over {} tokens of data\n",
             static_cast<double>(config.parameter_count()) / 1e6, to_string(config),
             compute.backend->info().name, to_string(compute.dtype),
             format_bytes(bytes_for(run.step)), run.schedule.steps, run.step.micro_batches,
             run.step.batch, run.step.seq, run.data.size());
  print_summary(train(compute, source.model, run), run, Throughput(compute, config, run.step),
                flags.compute.json);
  return 0;
}

}  // namespace

void add_train(Command& program) {
  const auto flags = std::make_shared<TrainFlags>();
  Command command = program.add("train", "Train a model", [flags] { return run_train(*flags); });
  flags->declare(command);
}

}  // namespace kiln::cli
