#include "train/plan/run_directory.h"

#include <fmt/format.h>

#include "formats/hf_model.h"
#include "formats/peft.h"
#include "train/loop/retention.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

/// Returns the flag's one value, or "" if the run has none.
std::string value_of(const RunSettings& settings, const std::string& flag) {
  const auto found = settings.flags.find(flag);
  return found == settings.flags.end() || found->second.empty() ? "" : found->second[0];
}

}  // namespace

RunDirectory::RunDirectory(Path path, bool resume, Access access) : path_(std::move(path)) {
  if (access == Access::kWrite) {
    if (fs::exists(path_) &&
        (!fs::is_directory(path_) || is_hf_folder(path_) || is_adapter_folder(path_))) {
      reject("--out {}: it is {}, not a run directory", path_.string(),
             fs::is_directory(path_) ? "a model's folder" : "a file");
    }
    if (fs::exists(path_ / kRunName)) {
      check_run_version(path_);
      lock_ = std::make_shared<FolderLock>(path_);
    }
    reject_if_in_use(resume);
  }
  if (!resume) return;
  const std::optional<Path> folder = newest_whole_checkpoint(path_, Need::kTrainingState);
  if (!folder) {
    if (access == Access::kWrite && fs::exists(path_ / kRunName))
      unsaved_ = read_run_settings(path_);
    return;
  }
  const Checkpoint checkpoint = read_checkpoint(*folder);
  // Going on from it would treat the real checkpoints after its step as damaged.
  if (*folder != checkpoint_path(path_, checkpoint.snapshot.steps)) {
    reject("cannot resume {}: {} holds step {}; move it out of the folder", path_.string(),
           folder->filename().string(), checkpoint.snapshot.steps);
  }
  resumed_ = read_json_object(checkpoint.notes, *folder, [&](const ParsedJson& notes) {
    return Resumed{*folder, checkpoint.snapshot, RunSettings::from_json(notes),
                   Json::parse(notes.at("line").get<std::string>()), checkpoint.base.name};
  });
}

void RunDirectory::reject_if_in_use(bool resume) const {
  const bool has_logs = fs::exists(path_ / kMetricsName) || fs::exists(path_ / kSamplesName);
  const bool is_ours = fs::exists(path_ / kRunName) || has_own_checkpoint(path_);
  if (has_logs && !is_ours) reject("--out {}: it has the logs of another program", path_.string());
  if (const Path tuning = path_ / kTuningName;
      !is_ours && fs::exists(tuning) && !MappedFile(tuning).text().starts_with("kiln-tuning"))
    reject("--out {}: it has a {} of another program", path_.string(), kTuningName);
  if (is_ours && !resume)
    reject("--out {}: it holds a run; go on with --resume, or choose another folder",
           path_.string());
}

std::string RunDirectory::model_to_open(const std::string& model) const {
  if (!resumed_ || value_of(resumed_->settings, "--model") != model) return model;
  if (!resumed_->snapshot.config().lora) return to_string(resumed_->snapshot.config());
  const bool has_moved = Path(resumed_->base).is_absolute() && !status_of(resumed_->base);
  return has_moved ? model : resumed_->base;
}

std::string RunDirectory::checkpoint_identity() const {
  if (!resumed_) return "none";
  // That file has the checksums of all the others.
  return fmt::format("{} with the checksum {:08x}", resumed_->folder.filename().string(),
                     crc32_of(MappedFile(resumed_->folder / kChecksumsName).text()));
}

std::optional<Json> RunDirectory::validated_line() const {
  std::optional<Json> validated;
  for_each_logged_step(path_ / kMetricsName, [&](const ParsedJson& json, std::string_view line) {
    if (resumed_ && json["step"] == resumed_->snapshot.steps && has_number(json, "val_loss"))
      validated = Json::parse(line);
  });
  return validated;
}

std::optional<Path> RunDirectory::last_good_checkpoint() const {
  const std::map<int64_t, Path> all = checkpoints_in(path_);
  std::optional<Path> good;
  for_each_logged_step(path_ / kMetricsName, [&](const ParsedJson& line, std::string_view) {
    const int64_t step = line["step"];
    // A step's loss and gradient are those of the weights before it.
    if (all.contains(step - 1) && has_number(line, "loss") && has_number(line, "grad_norm"))
      good = all.at(step - 1);
    if (all.contains(step) && has_number(line, "val_loss")) good = all.at(step);
  });
  return good;
}

std::shared_ptr<const FolderLock> RunDirectory::locked() const {
  if (lock_) return lock_;
  const auto lock = std::make_shared<FolderLock>(path_);
  // Another process may have come and gone since this one looked.
  reject_if_in_use(resumed_.has_value());
  return lock;
}

}  // namespace kiln
