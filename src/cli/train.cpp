#include <fmt/core.h>

#include "cli/flags.h"
#include "cli/process.h"
#include "cli/stop_signals.h"
#include "settings/config_file.h"
#include "train/loop/trainer.h"
#include "train/plan/overview.h"

namespace kiln::cli {
namespace {

struct TrainFlags {
  TrainSettings settings;
  std::string config;
  bool json = false;
};

void print_json(const RunPlan& plan, const TrainingSummary& summary) {
  const Json& line = summary.last_line;
  const std::optional<double>& ms = summary.median_milliseconds;
  const std::optional<BestModel>& best = summary.best;
  fmt::print(
      "{}\n",
      to_line({{"steps", line.at("step")},
               {"loss", line.value("loss", Json())},
               {"val_loss", line.value("val_loss", Json())},
               {"val_reward", line.value("val_reward", Json())},
               {"val_is_trained_on", plan.data.validates_on_train},
               {"ms", ms ? Json(*ms) : Json()},
               {"tokens_per_s", ms && !line.contains("answer_tokens")
                                    ? Json(1000 * static_cast<double>(plan.step.tokens()) / *ms)
                                    : Json()},
               {"memory_bytes", summary.memory_bytes},
               {"model", summary.model.string()},
               {"best_step", best ? Json(best->step) : Json()},
               {"best_val_loss", best ? Json(best->val_loss) : Json()},
               {"best_model", best ? Json(best->folder.string()) : Json()},
               {"sample", summary.sample}}));
}

void print_text(const RunPlan& plan, const TrainingSummary& summary) {
  const bool validates_on_train = plan.data.validates_on_train;
  // A best model's loss is the reward with a minus, if it follows one.
  const bool has_rewards = plan.follows_reward();
  const char* measure = has_rewards ? "reward" : "loss";
  const double sign = has_rewards ? -1 : 1;
  if (const Json last = summary.last_line.value(fmt::format("val_{}", measure), Json());
      last.is_number()) {
    fmt::print("{} {:.4f}. ",
               validates_on_train
                   ? fmt::format("{} on trained data", has_rewards ? "Reward" : "Loss")
                   : fmt::format("Validation {}", measure),
               last.get<double>());
  }
  fmt::print("The model is in {}\n", summary.model.string());
  if (const auto& best = summary.best;
      best && summary.last_line.at("step") != best->step && !validates_on_train) {
    fmt::print(
        "The best validation {} was {:.4f}, at step {}. That model is in {}, or for short {}\n",
        measure, sign * best->val_loss, best->step, best->folder.string(),
        Path(best->folder).replace_filename("best").string());
  }
  if (!summary.sample.empty())
    fmt::print("Sample{}:\n{}\n", plan.data.tokenizer.has_token_bytes() ? "" : ", as ids",
               summary.sample);
}

TrainingSummary train_until_signalled(const RunPlan& plan) {
  Trainer trainer(plan);
  // Until here there is nothing to save, so a signal ends the process at once.
  const StopSignals signals;
  try {
    return trainer.train(StopSignals::received);
  } catch (const Interrupted& stop) {
    throw Interrupted(stop.signal,
                      fmt::format("{}. To go on, run the same command with {}--resume", stop.what(),
                                  plan.settings.out.empty()
                                      ? fmt::format("--out {} ", plan.directory.path().string())
                                      : ""));
  }
}

int run_train(const TrainFlags& flags) {
  run_as_rank(launch_for(flags.settings), [&](const distributed::ProcessGroup& group) {
    const RunPlan plan = plan_run(flags.settings, group);
    if (flags.settings.dry_run) {
      if (group.is_root())
        fmt::print("{}\n", flags.json ? to_line(overview_json(plan)) : overview_of(plan));
      return;
    }
    const TrainingSummary summary = train_until_signalled(plan);
    if (group.is_root()) flags.json ? print_json(plan, summary) : print_text(plan, summary);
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
  command->settings(table_of(flags->settings));
  command->section(kRunHeading);
  command->text("--config", flags->config, "A TOML file of these settings, which flags override");
  declare_json(*command, flags->json);
  command->show_first({"--model", "--data", "--out", "--resume", "--epochs", "--dry-run",
                       "--reward", "--lr", "--lora", "--quantize", "--val", "--system",
                       "--prompt-field", "--completion-field"});
}

}  // namespace kiln::cli
