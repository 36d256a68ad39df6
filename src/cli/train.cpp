#include <fmt/core.h>

#include "cli/example_flags.h"
#include "cli/flags.h"
#include "cli/process.h"
#include "cli/stop_signals.h"
#include "train/config_file.h"
#include "train/overview.h"
#include "train/trainer.h"

namespace kiln::cli {
namespace {

struct TrainFlags {
  TrainSettings settings;
  std::string config;
  bool json = false;
};

void declare_flags(Command& command, TrainFlags& flags) {
  command.text("--config", flags.config, "A TOML file of these settings, which flags override");
  declare_step(command, flags.settings);
  declare_examples(command, flags.settings.examples);
  command.settings(
      table_of(flags.settings),
      {{"--weights", "Each --data's share of the rows. Default: by size"},
       {"--val", "Validation data. Default: 5% of each --data, up to 1M tokens"},
       {"--out", "The run directory. Default: runs/DATE-TIME"},
       {"--resume",
        "Go on from --out's last checkpoint, if it has one. Flags left out stay as they were"},
       {"--steps", "Default: one pass over the data, or up to three for trained weights"},
       {"--epochs", "Passes over the data, in the place of --steps"},
       {"--dry-run", "Say what the run would do, and stop"},
       {"--lr",
        "The peak rate. Default: 6e-4, or 5e-5 for trained weights. With --lora, up to 1e-3 by the "
        "model's width"},
       {"--muon-lr-factor",
        "Muon's rate, in multiples of --lr. Default: 8, or 1 for trained weights"},
       {"--schedule", "What follows the warm-up"},
       {"--warmup", "Steps. Default: 5% of --steps"},
       {"--final-lr-fraction", "Where the decay ends"},
       {"--weight-decay", "On matrices and embeddings"},
       {"--beta1", "AdamW's decay of the mean"},
       {"--beta2", "AdamW's decay of the square"},
       {"--clip", "The largest gradient norm; 0 for no limit"},
       {"--skip-loss-z", "Skip a step whose loss has a higher z-score; 0 for none"},
       {"--skip-norm-z", "The same for the gradient's norm"},
       {"--val-every",
        "Steps; 0 for only at the end. Default: 250, or up to a tenth of --steps for trained "
        "weights"},
       {"--val-tokens", "The most to validate on. Default: 20 × --batch rows, or 320 for auto"},
       {"--early-stopping", "End the run after so many validations with no new best; 0 for never"},
       {"--hellaswag", "Also score this HellaSwag file at each validation"},
       {"--sample-every", "Steps; 0 for only at the end"},
       {"--sample-tokens", "A sample's length. Default: 256 bytes or 64 tokens"},
       {"--save-every", "Steps; 0 for only by --save-minutes and at the end"},
       {"--save-minutes", "The longest time without a checkpoint; 0 for no limit"},
       {"--keep", "The latest checkpoints that stay; 0 for all"},
       {"--keep-every", "Steps between milestones, which are saved and stay"},
       {"--no-keep-best", "Keep no copy of the model with the best validation loss"},
       {"--gpus", "Start so many ranks on this machine, each on a GPU or else on the CPU"},
       {"--rank-timeout",
        "Seconds after which a rank that is missing, silent or stuck ends the run"}});
  declare_compute(command, flags.settings.compute, flags.json);
}

void print_summary(const TrainingSummary& summary, const RunPlan& plan, bool json) {
  const Json& line = summary.last_line;
  const Json val_loss = line.value("val_loss", Json());
  const std::string model = summary.model;
  const std::optional<BestModel>& best = summary.best;
  if (json) {
    const std::optional<double>& ms = summary.median_milliseconds;
    fmt::print("{}\n",
               to_line({{"steps", line.at("step")},
                        {"loss", line.at("loss")},
                        {"val_loss", val_loss},
                        {"ms", ms ? Json(*ms) : Json()},
                        {"tokens_per_s",
                         ms ? Json(1000 * static_cast<double>(plan.step.tokens()) / *ms) : Json()},
                        {"memory_bytes", summary.memory_bytes},
                        {"model", model},
                        {"best_step", best ? Json(best->step) : Json()},
                        {"best_val_loss", best ? Json(best->val_loss) : Json()},
                        {"best_model", best ? Json(best->folder.string()) : Json()},
                        {"sample", summary.sample}}));
    return;
  }
  if (val_loss.is_number()) fmt::print("Validation loss {:.4f}. ", val_loss.get<double>());
  fmt::print("The model is in {}\n", model);
  if (best && best->step != line.at("step")) {
    fmt::print(
        "The best validation loss was {:.4f}, at step {}. That model is in {}, or for short {}\n",
        best->val_loss, best->step, best->folder.string(),
        (plan.directory.path() / "best").string());
  }
  if (!summary.sample.empty())
    fmt::print("Sample{}:\n{}\n", plan.data.tokenizer.has_token_bytes() ? "" : ", as ids",
               summary.sample);
}

TrainingSummary train_until_signalled(RunPlan& plan) {
  Trainer trainer(plan);
  // Until here there is nothing to save, so a signal ends the process at once.
  const StopSignals signals;
  return trainer.train(StopSignals::received);
}

int run_train(const TrainFlags& flags) {
  run_as_rank(launch_for(flags.settings), [&](const distributed::ProcessGroup& group) {
    RunPlan plan(flags.settings, group);
    if (flags.settings.dry_run) {
      if (group.is_root())
        fmt::print("{}\n", flags.json ? to_line(overview_json(plan)) : overview_of(plan));
      return;
    }
    const TrainingSummary summary = train_until_signalled(plan);
    if (group.is_root()) print_summary(summary, plan, flags.json);
  });
  return 0;
}

}  // namespace

void add_train(Command& program) {
  const auto flags = std::make_shared<TrainFlags>();
  const auto command = std::make_shared<Command>(program);
  *command = program.add("train", "Train or fine-tune a model", [flags, command] {
    flags->settings.given = command->given(table_of(flags->settings));
    if (!flags->config.empty()) flags->settings = with_config_file(flags->settings, flags->config);
    return run_train(*flags);
  });
  declare_flags(*command, *flags);
}

}  // namespace kiln::cli
