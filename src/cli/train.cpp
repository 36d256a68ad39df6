#include <fmt/core.h>

#include "api/access.h"
#include "cli/example_flags.h"
#include "cli/flags.h"
#include "cli/process.h"
#include "cli/stop_signals.h"
#include "train/config_file.h"
#include "train/overview.h"

namespace kiln::cli {
namespace {

struct TrainFlags {
  TrainSettings settings;
  std::string config;
  bool json = false;
};

void declare_run(Command& command, TrainFlags& flags) {
  const SettingsTable table = table_of(flags.settings);
  command.section(kDataSection);
  command.settings(
      table,
      {{"--base", kBaseHelp},
       {"--weights", "Each --data's share of the rows. Default: by size"},
       {"--document-mask",
        "Whether documents that share a row are hidden from each other. auto is on for a k preset, "
        "and for a model that was trained so"},
       {"--init",
        "For fresh weights. zero starts the head and each block's output at 0, and is a k preset's "
        "auto"}});
  command.section("The run");
  command.settings(
      table,
      {{"--out", "The run directory. Default: runs/DATE-TIME"},
       {"--resume",
        "Go on from --out's last checkpoint, if it has one. Flags left out stay as they were"},
       {"--steps",
        "Default: one pass over the data, or up to three for trained weights, or four for a k "
        "preset"},
       {"--epochs", "Passes over the data, in the place of --steps"},
       {"--tokens", "A budget of tokens, such as 2e9. Without --model, it chooses a k preset"},
       {"--minutes",
        "A budget of time for the steps, of which kiln times a few first. It also chooses a k "
        "preset"},
       {"--dry-run", "Say what the run would do, and stop"}});
  command.text("--config", flags.config, "A TOML file of these settings, which flags override");
  command.section("The learning rate");
  command.settings(
      table,
      {{"--lr",
        "The peak rate. Default: 6e-4, or 5e-5 for trained weights. With --lora, up to 1e-3 by the "
        "model's width. A k preset has its own, and its own optimizer and step"},
       {"--warmup", "Steps. Default: 5% of --steps, or up to 250 for AdamW from scratch"},
       {"--schedule", "What follows the warm-up"},
       {"--final-lr-fraction", "Where the decay ends, as a share of --lr"},
       {"--muon-lr-factor",
        "Muon's rate, in multiples of --lr. Default: 8, or 1 for trained weights or a k preset"},
       {"--embedding-lr-factor",
        "The embeddings' rate, in multiples of --lr. Default: 1, or more for a k preset"},
       {"--head-lr-factor", "The same for a head that is not tied. Default: 1"}});
}

void declare_upkeep(Command& command, const SettingsTable& table) {
  command.section(kOptimizerSection);
  command.settings(table,
                   {{"--weight-decay", "On matrices and embeddings"},
                    {"--beta1", "AdamW's decay of the mean"},
                    {"--beta2", "AdamW's decay of the square"},
                    {"--clip", "The largest gradient norm; 0 for no limit"},
                    {"--skip-loss-z", "Skip a step whose loss has a higher z-score; 0 for none"},
                    {"--skip-norm-z", "The same for the gradient's norm"}});
  command.section("Validation and samples");
  command.settings(
      table,
      {{"--val",
        "Files, a fraction of --data to hold out, or none. Default: 5%, up to 1M tokens or 1000 "
        "records; fewer than 1000 records all train"},
       {"--val-every",
        "Steps; 0 for only at the end. Default: 250, or up to a tenth of --steps for trained "
        "weights"},
       {"--val-tokens",
        "The most to validate on. Default: all examples; of text, 20 × --batch rows, or 320 for "
        "auto"},
       {"--early-stopping", "End the run after so many validations with no new best; 0 for never"},
       {"--hellaswag", "Also score this HellaSwag file at each validation"},
       {"--sample-every", "Steps; 0 for only at the end"},
       {"--sample-tokens", "A sample's length. Default: 256 bytes or 64 tokens"}});
  command.section("Checkpoints");
  command.settings(table,
                   {{"--save-every", "Steps; 0 for only by --save-minutes and at the end"},
                    {"--save-minutes", "The longest time without a checkpoint; 0 for no limit"},
                    {"--keep", "The latest checkpoints that stay; 0 for all"},
                    {"--keep-every", "Steps between milestones, which are saved and stay"},
                    {"--no-keep-best", "Keep no copy of the model with the best validation loss"}});
}

void declare_flags(Command& command, TrainFlags& flags) {
  const SettingsTable table = table_of(flags.settings);
  declare_model_and_data(command, flags.settings);
  declare_run(command, flags);
  declare_step(command, flags.settings);
  declare_upkeep(command, table);
  declare_examples(command, flags.settings.examples);
  declare_text(command, flags.settings.text);
  declare_compute(command, flags.settings.compute, flags.json);
  command.section(kDeviceSection);
  command.settings(
      table, {{"--no-graph", kNoGraphHelp},
              {"--gpus", "Start so many ranks on this machine, each on a GPU or else on the CPU"},
              {"--rank-timeout",
               "Seconds after which a rank that is missing, silent or stuck ends the run"}});
}

void print_json(const lm::TrainResult& result, int64_t tokens_per_step, bool validates_on_train) {
  const std::optional<double>& ms = result.step_milliseconds;
  const std::optional<lm::TrainResult::Best>& best = result.best;
  fmt::print("{}\n",
             to_line({{"steps", result.steps},
                      {"loss", result.loss},
                      {"val_loss", result.val_loss ? Json(*result.val_loss) : Json()},
                      {"val_is_trained_on", validates_on_train},
                      {"ms", ms ? Json(*ms) : Json()},
                      {"tokens_per_s",
                       ms ? Json(1000 * static_cast<double>(tokens_per_step) / *ms) : Json()},
                      {"memory_bytes", result.memory_bytes},
                      {"model", result.model},
                      {"best_step", best ? Json(best->step) : Json()},
                      {"best_val_loss", best ? Json(best->val_loss) : Json()},
                      {"best_model", best ? Json(best->model) : Json()},
                      {"sample", result.sample}}));
}

void print_text(const lm::TrainResult& result, bool sample_is_text, bool validates_on_train) {
  if (result.val_loss) {
    fmt::print("{} {:.4f}. ", validates_on_train ? "Loss on trained data" : "Validation loss",
               *result.val_loss);
  }
  fmt::print("The model is in {}\n", result.model);
  if (const auto& best = result.best; best && best->step != result.steps && !validates_on_train) {
    fmt::print(
        "The best validation loss was {:.4f}, at step {}. That model is in {}, or for short {}\n",
        best->val_loss, best->step, best->model,
        Path(best->model).replace_filename("best").string());
  }
  if (!result.sample.empty())
    fmt::print("Sample{}:\n{}\n", sample_is_text ? "" : ", as ids", result.sample);
}

lm::TrainResult train_until_signalled(lm::Trainer& trainer) {
  auto& state = lm::Access::state(trainer);
  state.load();
  // Until here there is nothing to save, so a signal ends the process at once.
  const StopSignals signals;
  state.signal = StopSignals::received;
  return trainer.train();
}

int run_train(const TrainFlags& flags) {
  run_as_rank(launch_for(flags.settings), [&](const distributed::ProcessGroup& group) {
    lm::Trainer trainer = lm::Access::trainer(flags.settings, group);
    const RunPlan& plan = lm::Access::state(trainer).plan;
    if (flags.settings.dry_run) {
      if (group.is_root())
        fmt::print("{}\n", flags.json ? to_line(overview_json(plan)) : trainer.overview());
      return;
    }
    // The plan is gone after training.
    const int64_t tokens_per_step = plan.step.tokens();
    const bool sample_is_text = plan.data.tokenizer.has_token_bytes();
    const bool validates_on_train = plan.data.validates_on_train;
    const lm::TrainResult result = train_until_signalled(trainer);
    if (group.is_root())
      flags.json ? print_json(result, tokens_per_step, validates_on_train)
                 : print_text(result, sample_is_text, validates_on_train);
  });
  return 0;
}

}  // namespace

void add_train(Command& program) {
  const auto flags = std::make_shared<TrainFlags>();
  const auto command = std::make_shared<Command>(program);
  *command = program.add(
      {"train", "Train or fine-tune a model",
       "--model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora 16 --out run"},
      [flags, command] {
        flags->settings.given = command->given(table_of(flags->settings));
        if (!flags->config.empty())
          flags->settings = with_config_file(flags->settings, flags->config);
        return run_train(*flags);
      });
  declare_flags(*command, *flags);
}

}  // namespace kiln::cli
