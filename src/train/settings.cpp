#include "train/settings.h"

#include <fmt/format.h>

#include "core/check.h"
#include "train/fit.h"

namespace kiln {
namespace {

using Scope = Setting::Scope;

constexpr std::array<std::string_view, 3> kDeviceNames{"auto", "cpu", "cuda"};
constexpr std::array<std::string_view, 4> kPrecisionNames{"auto", "fp32", "bf16", "fp8"};
constexpr std::array<std::string_view, 5> kFormatNames{"auto", "text", "jsonl", "csv", "tsv"};
constexpr std::array<std::string_view, 3> kBareIdNames{"auto", "uint16", "uint32"};
constexpr std::array<std::string_view, 2> kOptimizerNames{"adamw", "muon"};
constexpr std::array<std::string_view, 2> kStateNames{"fp32", "bf16"};
constexpr std::array<std::string_view, 3> kInitNames{"auto", "normal", "zero"};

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

/// Leaves the first choice out of the stored settings, so that a run from before the flag shows no
/// change.
template <class Enum>
Setting later_choice(const std::string& name, Enum& member,
                     std::span<const std::string_view> names) {
  Setting setting = Setting::choice(name, member, names);
  setting.get = [&member, name_of = setting.get] {
    return member == Enum{} ? Setting::Values() : name_of();
  };
  return setting;
}

}  // namespace

SettingsTable table_of(ComputeSettings& settings) {
  return {
      Setting::choice("--device", settings.device, kDeviceNames),
      Setting::choice("--precision", settings.precision, kPrecisionNames),
      Setting::texts("--kernel", settings.kernels),
      Setting::text("--tuning", settings.tuning).with_scope(Scope::kProcess),
      Setting::toggle("--no-cudnn", settings.no_cudnn),
      Setting::toggle("--one-stream", settings.one_stream),
  };
}

SettingsTable table_of(TextSettings& settings) {
  return {
      Setting::text("--tokenizer", settings.tokenizer).with_scope(Scope::kPath),
      Setting::choice("--format", settings.reading.format, kFormatNames),
      Setting::repeated("--text-field", settings.reading.fields),
      Setting::toggle("--skip-bad-records", settings.reading.skip_bad_records),
      Setting::toggle("--literal-quotes", settings.reading.literal_quotes),
      later_choice("--bin-dtype", settings.reading.bare_id_type, kBareIdNames),
      Setting::number("--text-memory", settings.reading.memory_mib, {0, 1 << 30})
          .with_scope(Scope::kProcess),
      Setting::toggle("--raw", settings.reading.raw),
      Setting::toggle("--special-tokens", settings.reading.special_tokens),
      Setting::toggle("--no-special-tokens", settings.reading.no_special_tokens),
  };
}

SettingsTable table_of(TrainSettings& settings) {
  SettingsTable table{
      Setting::text("--model", settings.model).with_scope(Scope::kPath),
      Setting::text("--base", settings.base).with_scope(Scope::kProcess),
      later_choice("--init", settings.init, kInitNames),
      Setting::texts("--data", settings.data).with_scope(Scope::kPath),
      Setting::numbers("--weights", settings.weights, {0, 1e15}),
      Setting::texts("--val", settings.val).with_scope(Scope::kPath),
      Setting::text("--hellaswag", settings.hellaswag).with_scope(Scope::kPath),

      Setting::number_or_auto("--batch", settings.batch, kExtent),
      Setting::number("--seq", settings.seq, kExtent),
      Setting::number("--tokens-per-step", settings.tokens_per_step, kPositive),
      later_choice("--document-mask", settings.document_mask, kDocumentMaskNames),
      Setting::number("--dropout", settings.dropout, {0, 0.99F}),
      Setting::choice("--recompute", settings.recompute, kRecomputeNames),
      Setting::number("--seed", settings.seed, {0, INT64_MAX}),
      Setting::toggle("--no-graph", settings.no_graph),

      Setting::choice("--optimizer", settings.optimizer, kOptimizerNames),
      later_choice("--optimizer-state", settings.optimizer_state, kStateNames),
      Setting::number("--weight-decay", settings.weight_decay, {0, 10}),
      Setting::number("--beta1", settings.beta1, kMomentum),
      Setting::number("--beta2", settings.beta2, kMomentum),
      Setting::number("--clip", settings.clip, kLimit),
      Setting::number("--muon-momentum", settings.muon_momentum, kMomentum),
      Setting::number("--muon-lr-factor", settings.muon_lr_factor, kFactor),
      Setting::number("--embedding-lr-factor", settings.embedding_lr_factor, kFactor),
      Setting::number("--head-lr-factor", settings.head_lr_factor, kFactor),
      Setting::number("--skip-loss-z", settings.skip_loss_z, kLimit),
      Setting::number("--skip-norm-z", settings.skip_norm_z, kLimit),

      Setting::number("--steps", settings.steps, kPositive),
      Setting::number("--epochs", settings.epochs, {1e-9, 1e9}).with_scope(Scope::kProcess),
      Setting::number("--tokens", settings.tokens, {1, 1e15}).with_scope(Scope::kProcess),
      Setting::number("--minutes", settings.minutes, {1e-3, 1e6}).with_scope(Scope::kProcess),
      Setting::number("--warmup", settings.warmup, kCount),
      Setting::number("--lr", settings.lr, {0, 1e30}),
      Setting::choice("--schedule", settings.schedule, kDecayNames),
      Setting::number("--final-lr-fraction", settings.final_lr_fraction, {0, 1}),

      Setting::number("--val-every", settings.val_every, kCount),
      Setting::number("--val-tokens", settings.val_tokens, kPositive),
      Setting::number("--early-stopping", settings.early_stopping, kCount),
      Setting::number("--sample-every", settings.sample_every, kCount),
      Setting::number("--sample-tokens", settings.sample_tokens, {0, 1 << 20}),

      Setting::text("--out", settings.out).with_scope(Scope::kProcess),
      Setting::toggle("--resume", settings.resume).with_scope(Scope::kProcess),
      Setting::toggle("--dry-run", settings.dry_run).with_scope(Scope::kProcess),
      Setting::number("--save-every", settings.save_every, kCount),
      Setting::number("--save-minutes", settings.save_minutes, {0, 1e6}),
      Setting::number("--keep", settings.keep, kCount),
      Setting::number("--keep-every", settings.keep_every, kCount),
      Setting::toggle("--no-keep-best", settings.no_keep_best),

      Setting::number("--gpus", settings.gpus, {1, 256}).with_scope(Scope::kProcess),
      Setting::number("--rank-timeout", settings.rank_timeout, {1, 1e6})
          .with_scope(Scope::kProcess),
  };
  for (const SettingsTable& part : {table_of(settings.text), table_of(settings.examples),
                                    table_of(settings.lora), table_of(settings.compute)})
    table.insert(table.end(), part.begin(), part.end());
  return table;
}

std::set<std::string> chosen_names(TrainSettings settings) {
  TrainSettings defaults;
  const SettingsTable default_rows = table_of(defaults);
  const SettingsTable rows = table_of(settings);
  std::set<std::string> names = settings.given;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (rows[i].get() != default_rows[i].get()) names.insert(rows[i].name);
  }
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
    if (setting.scope == Scope::kProcess || values.empty()) continue;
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
  return stored;
}

void require_same_settings(TrainSettings settings, const distributed::ProcessGroup& group) {
  const SettingsTable table = table_of(settings);
  distributed::ProcessGroup::Metadata common;
  for (const auto& [name, values] : to_stored(settings)) {
    if (find_setting(table, name)->scope == Scope::kRun)
      common.emplace_back(name, fmt::format("{}", fmt::join(values, " ")));
  }
  group.require_same(common);
}

}  // namespace kiln
