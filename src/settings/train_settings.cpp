#include "settings/train_settings.h"

#include <fmt/format.h>

#include "core/check.h"

namespace kiln {
namespace {

using enum Setting::Scope;
using enum Setting::OnResume;

constexpr std::array<std::string_view, 2> kOptimizerNames{"adamw", "muon"};
constexpr std::array<std::string_view, 2> kStateNames{"fp32", "bf16"};
constexpr std::array<std::string_view, 3> kInitNames{"auto", "normal", "zero"};
constexpr std::array<std::string_view, 3> kAnswersNames{"auto", "data", "own"};

constexpr Bounds<float> kMomentum{0, 0.99999F};
constexpr Bounds<float> kLimit{0, 1e9F};
constexpr Bounds<double> kFactor{0, 1e6};

/// Returns those that are set of the flags which say how long a run is.
std::vector<std::string> length_flags(const TrainSettings& settings) {
  std::vector<std::string> flags;
  if (settings.epochs) flags.emplace_back("--epochs");
  if (settings.steps) flags.emplace_back("--steps");
  if (settings.tokens) flags.emplace_back("--tokens");
  if (settings.minutes) flags.emplace_back("--minutes");
  return flags;
}

SettingsTable model_and_data_rows(TrainSettings& settings) {
  return under_heading(
      kDataHeading,
      {
          Setting::text("--model", settings.model).with(kPath).with(kOfTheJob).says(kModelHelp),
          Setting::texts("--data", settings.data).with(kPath).with(kOfTheJob).says(kDataHelp),
          Setting::text("--base", settings.base).with(kProcess).says(kBaseHelp),
          Setting::numbers("--weights", settings.weights, {0, 1e15})
              .with(kReadsData)
              .says("Each --data's share of the rows. Default: by size"),
          Setting::choice("--document-mask", settings.document_mask, kDocumentMaskNames)
              .with(kFixed)
              .says("Whether documents that share a row are hidden from each other. auto is on for "
                    "a k preset, and for a model that was trained so"),
          Setting::choice("--init", settings.init, kInitNames)
              .with(kFixed)
              .says("For fresh weights. zero starts the head and each block's output at 0, and is "
                    "a k preset's auto"),
      });
}

SettingsTable objective_rows(TrainSettings& settings) {
  return under_heading(
      "The objective",
      {
          Setting::choice("--objective", settings.objective, kObjectiveNames)
              .with(kFixed)
              .says("sft is cross-entropy. grpo learns from rewards, distill from a teacher, kto "
                    "from answers with a label, and the others from a chosen and a rejected "
                    "answer. auto follows the data and the flags"),
          Setting::number("--beta", settings.beta, {0, 1e6})
              .with(kFixed)
              .says("A preference's β: by default 0.1, or 2.5 for simpo. For distill, 0 is "
                    "KL(teacher‖student) and 1 the reverse: by default 0, or 1 on its own answers"),
          Setting::number("--margin", settings.margin, {0, 1e6})
              .with(kFixed)
              .says("simpo's γ. Default: 0.55 × --beta"),
          Setting::number("--undesirable-weight", settings.undesirable_weight, {1e-6, 1e6})
              .with(kFixed)
              .says("kto's factor on undesirable answers. Default: 1"),
          Setting::text("--teacher", settings.teacher)
              .with(kPath)
              .says("Distil this model, which has the same tokens, into --model"),
          Setting::choice("--answers", settings.answers, kAnswersNames)
              .with(kFixed)
              .says("Distil on the data's answers, or on the student's own. auto takes its own if "
                    "the records have none"),
      });
}

SettingsTable run_rows(TrainSettings& settings) {
  return under_heading(
      kRunHeading,
      {
          Setting::text("--out", settings.out)
              .with(kProcess)
              .says("The run directory. Default: runs/DATE-TIME"),
          Setting::toggle("--resume", settings.resume)
              .with(kProcess)
              .says("Go on from --out's last checkpoint, if it has one. Flags left out stay as "
                    "they were"),
          Setting::number("--steps", settings.steps, kPositive)
              .says("Default: one pass over the data, or up to three for trained weights, or four "
                    "for a k preset"),
          Setting::number("--epochs", settings.epochs, {1e-9, 1e9})
              .with(kProcess)
              .says("Passes over the data, in the place of --steps"),
          Setting::number("--tokens", settings.tokens, {1, 1e15})
              .with(kProcess)
              .says("A budget of tokens, such as 2e9. Without --model, it chooses a k preset"),
          Setting::number("--minutes", settings.minutes, {1e-3, 1e6})
              .with(kProcess)
              .says("A budget of time for the steps, of which kiln times a few first. It also "
                    "chooses a k preset"),
          Setting::toggle("--dry-run", settings.dry_run)
              .with(kProcess)
              .says("Say what the run would do, and stop"),
      });
}

SettingsTable rate_rows(TrainSettings& settings) {
  return under_heading(
      "The learning rate",
      {
          Setting::number("--lr", settings.lr, {0, 1e30})
              .says("The peak rate. Default: 6e-4, or 5e-5 for trained weights. With --lora, up to "
                    "1e-3 by the model's width. Preferences and rewards take 1e-6, or a tenth of "
                    "LoRA's. A k preset has its own"),
          Setting::number("--warmup", settings.warmup, kCount)
              .says("Steps. Default: 5% of --steps, or up to 250 for AdamW from scratch"),
          Setting::choice("--schedule", settings.schedule, kDecayNames)
              .says("What follows the warm-up"),
          Setting::number("--final-lr-fraction", settings.final_lr_fraction, {0, 1})
              .says("Where the decay ends, as a share of --lr"),
          Setting::number("--muon-lr-factor", settings.muon_lr_factor, kFactor)
              .says("Muon's rate, in multiples of --lr. Default: 8, or 1 for trained weights or a "
                    "k preset"),
          Setting::number("--embedding-lr-factor", settings.embedding_lr_factor, kFactor)
              .says(
                  "The embeddings' rate, in multiples of --lr. Default: 1, or more for a k preset"),
          Setting::number("--head-lr-factor", settings.head_lr_factor, kFactor)
              .says("The rate of a head that is not tied, in multiples of --lr. Default: 1"),
      });
}

SettingsTable step_rows(TrainSettings& settings) {
  return under_heading(
      "One step",
      {
          Setting::number_or_auto("--batch", settings.batch, kExtent)
              .with(kOfTheJob)
              .says("Rows in a micro-batch, or auto for the most that fit"),
          Setting::number("--seq", settings.seq, kExtent)
              .with(kFixed)
              .says("Tokens in a row. Default: the model's context, up to 1024, or 2048 for chats"),
          Setting::number("--tokens-per-step", settings.tokens_per_step, kPositive)
              .with(kFixed)
              .says("Accumulate micro-batches up to this many tokens. Default: one on each rank"),
          Setting::number("--dropout", settings.dropout, {0, 0.99F})
              .says("On embeddings, attention and residual branches"),
          Setting::number("--balance-weight", settings.balance_weight, {0, 1000})
              .says("Of the loss that keeps experts evenly used. Default: as the model's config "
                    "has it"),
          Setting::choice("--recompute", settings.recompute, kRecomputeNames)
              .with(kOfTheJob)
              .says("Trade time for memory; the result stays the same"),
          Setting::toggle("--shard", settings.shard)
              .with(kOfTheJob)
              .says("Spread the layers' weights and gradients over the ranks. Default: if nothing "
                    "else fits"),
          Setting::toggle("--offload", settings.offload)
              .with(kOfTheJob)
              .says("Keep in host memory what does not fit. Default: on a GPU, if nothing else "
                    "fits"),
          Setting::number("--memory", settings.memory_gib, {1e-6, 1e6})
              .with(kProcess)
              .says("GiB of the device's memory that a rank may use. With --dry-run --device cuda, "
                    "it plans for such a card on any machine. Default: what is free"),
          Setting::number("--seed", settings.seed, {0, INT64_MAX})
              .with(kFixed)
              .says("For weights, data order, dropout and rounding"),
      });
}

SettingsTable optimizer_rows(TrainSettings& settings) {
  return under_heading(
      "The optimizer",
      {
          Setting::choice("--optimizer", settings.optimizer, kOptimizerNames)
              .with(kFixed)
              .says("muon is Muon for the blocks' matrices, and AdamW for the rest"),
          Setting::choice("--optimizer-state", settings.optimizer_state, kStateNames)
              .says("bf16 keeps no master weights, and halves a parameter's memory"),
          Setting::number("--muon-momentum", settings.muon_momentum, kMomentum)
              .says("Muon's decay of the mean"),
          Setting::number("--weight-decay", settings.weight_decay, {0, 10})
              .says("On matrices and embeddings"),
          Setting::number("--beta1", settings.beta1, kMomentum).says("AdamW's decay of the mean"),
          Setting::number("--beta2", settings.beta2, kMomentum).says("AdamW's decay of the square"),
          Setting::number("--clip", settings.clip, kLimit)
              .says("The largest gradient norm; 0 for no limit"),
          Setting::number("--skip-loss-z", settings.skip_loss_z, kLimit)
              .says("Skip a step whose loss has a higher z-score; 0 for none"),
          Setting::number("--skip-norm-z", settings.skip_norm_z, kLimit)
              .says("Skip a step whose gradient norm has a higher z-score; 0 for none"),
      });
}

SettingsTable validation_rows(TrainSettings& settings) {
  return under_heading(
      "Validation and samples",
      {
          Setting::texts("--val", settings.val)
              .with(kPath)
              .says("Files, a fraction of --data to hold out, or none. Default: 5%, up to 1M "
                    "tokens or 1000 records; fewer than 1000 records all train"),
          Setting::number("--val-every", settings.val_every, kCount)
              .says("Steps; 0 for only at the end. Default: 250, or up to a tenth of --steps for "
                    "trained weights"),
          Setting::number("--val-tokens", settings.val_tokens, kPositive)
              .says("The most to validate on. Default: all examples; of text, 20 × --batch rows, "
                    "or 320 for auto"),
          Setting::texts("--val-reward", settings.val_rewards)
              .says("Also answer the validation examples, and choose the best model by these "
                    "rewards instead of the loss"),
          Setting::number("--early-stopping", settings.early_stopping, kCount)
              .says("End the run after so many validations with no new best; 0 for never"),
          Setting::text("--hellaswag", settings.hellaswag)
              .with(kPath)
              .says("Also score this HellaSwag file at each validation"),
          Setting::number("--sample-every", settings.sample_every, kCount)
              .says("Steps; 0 for only at the end"),
          Setting::number("--sample-tokens", settings.sample_tokens, {0, 1 << 20})
              .says("A sample's length. Default: 256 bytes or 64 tokens"),
      });
}

SettingsTable checkpoint_rows(TrainSettings& settings) {
  return under_heading("Checkpoints",
                       {
                           Setting::number("--save-every", settings.save_every, kCount)
                               .with(kOfTheJob)
                               .says("Steps; 0 for only by --save-minutes and at the end"),
                           Setting::number("--save-minutes", settings.save_minutes, {0, 1e6})
                               .with(kOfTheJob)
                               .says("The longest time without a checkpoint; 0 for no limit"),
                           Setting::number("--keep", settings.keep, kCount)
                               .with(kOfTheJob)
                               .says("The latest checkpoints that stay; 0 for all"),
                           Setting::number("--keep-every", settings.keep_every, kCount)
                               .with(kOfTheJob)
                               .says("Steps between milestones, which are saved and stay"),
                           Setting::toggle("--no-keep-best", settings.no_keep_best)
                               .says("Keep no copy of the model with the best validation loss"),
                       });
}

SettingsTable launch_rows(TrainSettings& settings) {
  return under_heading(
      kDeviceHeading,
      {
          Setting::toggle("--no-graph", settings.no_graph).with(kOfTheJob).says(kNoGraphHelp),
          Setting::number("--gpus", settings.gpus, {1, 256})
              .with(kProcess)
              .says("Start so many ranks on this machine, each on a GPU or else on the CPU"),
          Setting::number("--rank-timeout", settings.rank_timeout, {1, 1e6})
              .with(kProcess)
              .says("Seconds after which a rank that is missing, silent or stuck ends the run"),
      });
}

}  // namespace

SettingsTable table_of(TrainSettings& settings) {
  return joined({model_and_data_rows(settings), run_rows(settings), objective_rows(settings),
                 table_of(settings.grpo), rate_rows(settings), step_rows(settings),
                 table_of(settings.lora), optimizer_rows(settings), validation_rows(settings),
                 checkpoint_rows(settings), table_of(settings.examples), table_of(settings.text),
                 table_of(settings.compute), launch_rows(settings)});
}

std::set<std::string> chosen_names(const TrainSettings& settings) {
  std::set<std::string> names = settings.given;
  for (const std::string& name : changed_names(settings)) names.insert(name);
  return names;
}

void validate(TrainSettings settings) {
  const SettingsTable table = table_of(settings);
  check_ranges(table);
  for (const std::string& name : settings.given) {
    if (find_setting(table, name) == nullptr) reject("there is no setting named {}", name);
  }
  if (const std::vector<std::string> flags = length_flags(settings); flags.size() > 1)
    reject("{} and {} exclude each other", flags[0], flags[1]);
  if (settings.resume && settings.out.empty()) reject("--resume needs --out, the run's directory");
}

void check_mask_for_examples(DocumentMaskChoice choice) {
  if (choice == DocumentMaskChoice::kOff)
    reject("--document-mask off applies to text; chats and pairs never attend to each other");
}

StoredFlags to_stored(TrainSettings settings) {
  const std::set<std::string> chosen = chosen_names(settings);
  StoredFlags stored;
  for (const Setting& setting : table_of(settings)) {
    const Setting::Values values = setting.get();
    if (setting.scope == kProcess || values.empty()) continue;
    const bool is_blank =
        setting.type == Setting::Type::kToggle ? !*setting.enabled : values[0].empty();
    if (!is_blank || chosen.contains(setting.name)) stored[setting.name] = values;
  }
  return stored;
}

TrainSettings merged_with(TrainSettings settings, const StoredFlags& stored) {
  std::set<std::string> chosen = chosen_names(settings);
  if (!length_flags(settings).empty())
    chosen.insert({"--steps", "--epochs", "--tokens", "--minutes"});
  for (const Setting& setting : table_of(settings)) {
    const auto found = stored.find(setting.name);
    if (found == stored.end() || chosen.contains(setting.name)) continue;
    setting.set(found->second);
    settings.given.insert(setting.name);
  }
  return settings;
}

StoredFlags normalized(StoredFlags stored) {
  TrainSettings scratch;
  for (const Setting& setting : table_of(scratch)) {
    const auto found = stored.find(setting.name);
    if (found == stored.end()) continue;
    setting.set(found->second);
    found->second = setting.get();
  }
  stored.merge(to_stored({}));
  return stored;
}

void require_same_settings(TrainSettings settings, const distributed::ProcessGroup& group) {
  const SettingsTable table = table_of(settings);
  distributed::ProcessGroup::Metadata common;
  for (const auto& [name, values] : to_stored(settings)) {
    if (find_setting(table, name)->scope == kRun)
      common.emplace_back(name, fmt::format("{}", fmt::join(values, " ")));
  }
  group.require_same(common);
}

}  // namespace kiln
