#include "train/run_directory.h"

#include <fmt/format.h>

#include <ranges>

#include "formats/hf_model.h"
#include "formats/peft.h"
#include "system/log.h"
#include "train/settings.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

void keep_steps_before(int64_t end, const Path& log) {
  FileWriter writer(log);
  for_each_logged_step(log, [&](const ParsedJson& json, std::string_view line) {
    if (json["step"] < end) writer.write(std::string(line) + "\n");
  });
  writer.commit();
}

/// Renames a damaged checkpoint, so that its step can be saved again. It is not deleted, because
/// the user may want to recover something from it.
void set_aside(const Path& damaged) {
  Path aside = damaged.string() + ".damaged";
  for (int copy = 2; fs::exists(aside); ++copy)
    aside = fmt::format("{}.damaged{}", damaged.string(), copy);
  fs::rename(damaged, aside);
}

template <class Map>
std::string value_in(const Map& map, const std::string& name) {
  const auto found = map.find(name);
  if (found == map.end()) return "none";
  if constexpr (std::is_same_v<typename Map::mapped_type, std::string>) {
    return found->second;
  } else {
    return fmt::format("{}", fmt::join(found->second, " "));
  }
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
      lock_.emplace(path_);
    }
    reject_if_in_use(resume);
  }
  if (!resume) return;
  const std::optional<Path> folder = newest_whole_checkpoint(path_, Need::kTrainingState);
  if (!folder) return;
  const Checkpoint checkpoint = read_checkpoint(*folder);
  resumed_ = read_json_object(checkpoint.notes, *folder, [&](const ParsedJson& notes) {
    return Resumed{*folder, checkpoint.snapshot, RunSettings::from_json(notes),
                   Json::parse(notes.at("line").get<std::string>()), checkpoint.base.name};
  });
}

void RunDirectory::reject_if_in_use(bool resume) const {
  const bool has_logs = fs::exists(path_ / kMetricsName) || fs::exists(path_ / kSamplesName);
  const bool is_ours = fs::exists(path_ / kRunName) || !checkpoints_in(path_).empty();
  if (has_logs && !is_ours) reject("--out {}: it has the logs of another program", path_.string());
  if (is_ours && !resume)
    reject("--out {}: it holds a run; go on with --resume, or choose another folder",
           path_.string());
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
    if (resumed_ && json["step"] == resumed_->snapshot.steps && json.contains("val_loss"))
      validated = Json::parse(line);
  });
  return validated;
}

void RunDirectory::check_continues(const RunSettings& settings) const {
  if (!resumed_) return;
  const RunSettings before{normalized(resumed_->settings.flags), resumed_->settings.facts};
  const auto require_same = [&](const auto& then, const auto& now, const std::string& name) {
    if (value_in(then, name) == value_in(now, name)) return;
    reject("cannot resume {}: its {} was {}, and is now {}", path_.string(), name,
           value_in(then, name), value_in(now, name));
  };
  for (const char* fact : {"model shape", "data"}) require_same(before.facts, settings.facts, fact);
  // If one of these changed, a step would get other rows, or the saved optimizer state would not
  // fit.
  for (const char* flag : {"--seq", "--tokens-per-step", "--seed", "--optimizer", "--lora",
                           "--quantize", "--train-embeddings"})
    require_same(before.flags, settings.flags, flag);
  for (const auto& [flag, values] : settings.flags) {
    if (value_in(before.flags, flag) == value_in(settings.flags, flag)) continue;
    log_line(fmt::format("kiln: {} changes from {} to {}", flag, value_in(before.flags, flag),
                         value_in(settings.flags, flag)));
  }
}

void RunDirectory::begin(const RunSettings& settings) {
  if (!lock_) {
    lock_.emplace(path_);
    // Another process may have come and gone since this one looked.
    reject_if_in_use(resumed_.has_value());
  }
  settings_ = settings;
  if (resumed_) settings_.data_rules = resumed_->settings.data_rules;
  write_run_settings(settings_, path_);
  const int64_t start = resumed_ ? resumed_->snapshot.steps : 0;
  for (const auto& [step, folder] : checkpoints_in(path_)) {
    if (step > start) set_aside(folder);
  }
  keep_steps_before(start, path_ / kMetricsName);
  keep_steps_before(start, path_ / kSamplesName);
}

void RunDirectory::save(const Snapshot& snapshot, const Json& line, const Tokenizer& tokenizer,
                        const AdapterBase& base, Retention retention) const {
  sync_to_disk(path_ / kMetricsName);  // A resumed run cannot write the earlier steps' lines again.
  Json notes = settings_.to_json();
  notes["line"] = to_line(line);
  write_checkpoint({snapshot, to_line(notes), base}, tokenizer,
                   checkpoint_path(path_, snapshot.steps));

  const std::map<int64_t, Path> all = checkpoints_in(path_);
  int64_t newer = 0;
  for (const auto& [step, folder] : std::views::reverse(all)) {
    if (retention.last == 0 || newer++ < retention.last ||
        (retention.every > 0 && step % retention.every == 0))
      continue;
    // It is renamed first, so that a removal that is cut short does not look like a damaged
    // checkpoint.
    fs::rename(folder, partial_name(folder));
    fs::remove_all(partial_name(folder));
  }
}

}  // namespace kiln
