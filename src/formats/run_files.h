#pragma once

// The files of a run directory, beside its checkpoints.

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "data/options.h"
#include "optim/schedule.h"
#include "system/file.h"
#include "system/json.h"

namespace kiln {

inline constexpr const char* kRunName = "run.json";
inline constexpr const char* kMetricsName = "metrics.jsonl";
inline constexpr const char* kSamplesName = "samples.jsonl";
inline constexpr const char* kTuningName = "tuning.txt";
inline constexpr const char* kConfigFileName = "config.toml";

/// The key under which the first step's metrics have the validation loss before training.
inline constexpr const char* kLossBeforeKey = "val_loss_before";

/// Raise this when the same files and flags may give other tokens than they did. kiln has no code
/// for an older reading, so a run that had one goes on with the present one.
inline constexpr int64_t kReadingVersion = 2;

/// How a run was set up, in the form that run.json and each checkpoint store.
struct RunSettings {
  /// The values of each flag, by its name, with the defaults filled in.
  std::map<std::string, std::vector<std::string>> flags;
  /// What the flags resolved to: the model's shape, the data's size and checksum, the device.
  std::map<std::string, std::string> facts;
  /// The rules by which the run reads its data. Files that do not say mean version 1.
  DataRules data_rules{};
  Rewarm rewarm{};
  int64_t reading =
      kReadingVersion;  ///< That gave the data's checksum. Files that do not say mean 1.
  /// The steps at which --early-stopping ended the run before it was continued.
  std::set<int64_t> early_stops{};
  /// The records that are not trained on, by file. Only run.json has them, and kiln never reads
  /// them.
  Json held_out{};

  [[nodiscard]] Json to_json() const;
  static RunSettings from_json(const ParsedJson& json);
};

void write_run_settings(const RunSettings& settings, const Path& run);
[[nodiscard]] RunSettings read_run_settings(const Path& run);
/// Rejects a run of a version that this kiln does not know. A run.json that is merely damaged
/// passes, since each checkpoint has the settings too.
void check_run_version(const Path& run);

/// The settings of the run that wrote `folder`, if that is a checkpoint or a run's best model. A
/// damaged file gives none, since the model opens without it.
[[nodiscard]] std::optional<RunSettings> settings_of_run(const Path& folder);
/// The first value of one of those flags, or "".
[[nodiscard]] std::string flag_of_run(const Path& folder, const std::string& flag);

/// Calls `body` with each line of a log, if there is one, parsed and as text. Each has a higher
/// `step` than the one before. Lines that are cut short or damaged are passed over.
void for_each_logged_step(const Path& log,
                          const std::function<void(const ParsedJson&, std::string_view)>& body);

/// Whether a line of a log has a value under this key, and a finite one.
[[nodiscard]] inline bool has_number(const ParsedJson& line, const char* key) {
  return line.contains(key) && line[key].is_number();
}

}  // namespace kiln
