#pragma once

// To add a setting, add its member here and its row in train_settings.cpp. Its flag, its help, its
// key in a TOML file, its range check and what a resume does with it all follow from the row.

#include <map>
#include <set>

#include "model/recompute.h"
#include "optim/optimizer.h"
#include "optim/schedule.h"
#include "settings/compute_settings.h"
#include "settings/example_settings.h"
#include "settings/grpo_settings.h"
#include "settings/lora_settings.h"
#include "settings/setting.h"
#include "settings/text_settings.h"

namespace kiln {

inline constexpr const char* kDataHeading = "The model and the data";
inline constexpr const char* kRunHeading = "The run";
inline constexpr const char* kModelHelp =
    "A Hugging Face folder or id (HuggingFaceTB/SmolLM2-135M), a run directory, an adapter, a "
    "config.json, a preset (k12, d12), a shape (layers=2,heads=2,channels=64,context=64) or an "
    "llm.c .bin";
inline constexpr const char* kDataHelp =
    "Text, JSON, CSV, Parquet, Arrow and token shards, as files, folders or globs, or "
    "hf://datasets/OWNER/NAME:SPLIT; - is standard input";
inline constexpr const char* kNoGraphHelp = "Launch each kernel instead of replaying a CUDA graph";

/// `kMuon` is Muon for the blocks' matrices, and AdamW for the other parameters.
enum class OptimizerChoice : uint8_t { kAdamW, kMuon };
/// `kAuto` is GRPO with a reward, distillation with a teacher, DPO for records with a chosen and a
/// rejected answer, and otherwise `kSft`.
enum class ObjectiveChoice : uint8_t {
  kAuto,
  kSft,
  kDpo,
  kIpo,
  kSimpo,
  kOrpo,
  kKto,
  kGrpo,
  kDistill
};
inline constexpr std::array<std::string_view, 9> kObjectiveNames{
    "auto", "sft", "dpo", "ipo", "simpo", "orpo", "kto", "grpo", "distill"};
/// Whose answers a student is taught on. `kAuto` is `kOwn` for records that have none.
enum class AnswersChoice : uint8_t { kAuto, kData, kOwn };
enum class StateChoice : uint8_t { kFp32, kBf16 };
/// How fresh weights are drawn. See `fresh_weights` and `zero_initialised`.
enum class InitChoice : uint8_t { kAuto, kNormal, kZero };
enum class DocumentMaskChoice : uint8_t { kAuto, kOff, kOn };
inline constexpr std::array<std::string_view, 3> kDocumentMaskNames{"auto", "off", "on"};

/// All that a user can ask of a training run. The members are named after the flags of `kiln
/// train`, which docs/training.md describes. An optional that is left empty gets a default that
/// depends on the model, the data or the device; `plan_run` fills those in.
struct TrainSettings {
  // The model and the data.
  std::string model;  ///< If it is empty, a budget chooses a preset.
  std::string base;   ///< Takes the place of the base that an adapter names.
  InitChoice init = InitChoice::kAuto;
  std::vector<std::string> data, val;
  std::vector<double> weights;  ///< One for each of `data`. If empty, all rows are equally likely.
  std::string hellaswag;
  TextSettings text;
  ExampleOptions examples;
  LoraSettings lora;

  // The objective.
  ObjectiveChoice objective = ObjectiveChoice::kAuto;
  std::optional<double> beta, margin, undesirable_weight;
  std::string teacher;
  AnswersChoice answers = AnswersChoice::kAuto;
  GrpoSettings grpo;

  // One step.
  std::optional<int64_t> batch = 4;  ///< Rows in a micro-batch. Empty takes the most that fit.
  std::optional<int64_t> seq, tokens_per_step;
  DocumentMaskChoice document_mask = DocumentMaskChoice::kAuto;
  float dropout = 0;
  std::optional<double> balance_weight;
  Recompute recompute = Recompute::kNone;
  int64_t seed = 0;
  bool no_graph = false;

  // The optimizer.
  OptimizerChoice optimizer = OptimizerChoice::kAdamW;
  StateChoice optimizer_state = StateChoice::kFp32;
  float weight_decay = AdamWSettings().weight_decay;
  float beta1 = AdamWSettings().beta1;
  float beta2 = AdamWSettings().beta2;
  float clip = AdamWSettings().clip;
  float muon_momentum = MuonSettings().momentum;
  std::optional<double> muon_lr_factor, embedding_lr_factor, head_lr_factor;
  float skip_loss_z = 0;
  float skip_norm_z = 0;

  // The learning rate's schedule.
  std::optional<int64_t> steps, warmup;
  std::optional<double> epochs, tokens, minutes;  ///< Each gives `steps`, and is not stored itself.
  std::optional<double> lr;
  Decay schedule = Decay::kCosine;
  double final_lr_fraction = 0.1;

  // Validation and samples. An interval of 0 steps means only at the end.
  std::optional<int64_t> val_every, val_tokens, sample_tokens;
  int64_t sample_every = 0;
  std::vector<std::string> val_rewards;
  std::optional<int64_t> early_stopping;  ///< Validations with no new best that end the run, or 0.

  // The run directory and its checkpoints.
  std::string out;
  bool resume = false;
  bool dry_run = false;  ///< The plan will not be trained, so it needs no weights.
  int64_t save_every = 0;
  double save_minutes = 15;
  int64_t keep = 3;
  int64_t keep_every = 0;
  bool no_keep_best = false;

  // The devices.
  ComputeSettings compute;
  std::optional<int64_t> gpus;
  bool shard = false, offload = false;
  std::optional<double> memory_gib;
  double rank_timeout = distributed::kDefaultTimeout;

  /// When a run resumes, a member that differs from its default overrides the stored value. To
  /// override one with the default itself, put its name here, such as "--dropout".
  std::set<std::string> given;
};

/// Returns a row for every member that has a flag. The rows refer to `settings`.
[[nodiscard]] SettingsTable table_of(TrainSettings& settings);

/// Rejects a value that is out of range, with the message that its flag would get.
void validate(TrainSettings settings);

/// Rejects `kOff`, since chats and pairs are always hidden from each other.
void check_mask_for_examples(DocumentMaskChoice choice);

/// Returns the names of the settings that the user has set, to a new value or explicitly.
[[nodiscard]] std::set<std::string> chosen_names(const TrainSettings& settings);

/// Settings as run.json and checkpoints store them: a list of strings under each flag's name.
using StoredFlags = std::map<std::string, Setting::Values>;

/// Leaves out the settings that are not set, and those that apply only to this process.
[[nodiscard]] StoredFlags to_stored(TrainSettings settings);
/// Gives the stored values to the settings that the user left alone. See `TrainSettings::given`.
/// Choosing any of --steps, --epochs, --tokens and --minutes overrides them all.
[[nodiscard]] TrainSettings merged_with(TrainSettings settings, const StoredFlags& stored);
/// Writes each value as `to_stored` would, so that 0.10 and 0.1 compare as equal. A flag that is
/// newer than the run gets its default.
[[nodiscard]] StoredFlags normalized(StoredFlags stored);

/// Rejects settings that differ between the ranks, other than paths. All ranks must call it.
void require_same_settings(TrainSettings settings, const distributed::ProcessGroup& group);

}  // namespace kiln
