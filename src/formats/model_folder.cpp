#include "formats/model_folder.h"

#include "formats/best_model.h"
#include "formats/gguf/file.h"
#include "formats/hf_model.h"
#include "formats/peft.h"
#include "system/log.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

/// RUN/best stands for the run's best model, unless something has that name.
std::optional<Path> run_of_best(const std::string& spec) {
  const Path path = Path(spec).has_filename() ? Path(spec) : Path(spec).parent_path();
  std::error_code ignored;
  if (path.filename() != "best" || fs::exists(path, ignored) ||
      !fs::is_directory(path.parent_path(), ignored))
    return std::nullopt;
  return path.parent_path();
}

Path best_model_of(const Path& run, const std::string& spec) {
  const std::optional<BestModel> best = find_best_model(run);
  if (!best) reject("--model {}: that folder has no model that was validated", spec);
  return best->folder;
}

void mention_best(const Path& run, const Path& newest) {
  const std::optional<BestModel> best = stored_best_model(run);
  if (!best || checkpoint_path(run, best->step) == newest) return;
  notice_once(
      fmt::format("this takes {}, the run's last checkpoint; its best validation was "
                  "at step {}, and {} gives that model",
                  newest.filename().string(), best->step, (run / "best").string()));
}

Path newest_model_of(const Path& run) {
  if (const std::optional<Path> newest = newest_whole_checkpoint(run, Need::kModel)) {
    mention_best(run, *newest);
    return *newest;
  }
  std::error_code ignored;
  for (const Path& file : fs::directory_iterator(run, ignored)) {
    if (file.extension() == ".gguf") gguf::reject_as_input(file);
  }
  reject("--model {}: the folder has no config.json and no checkpoint", run.string());
}

void check_undamaged(const Path& folder) {
  if (const auto damage = damage_in(folder, Need::kModel)) {
    reject("--model {} is damaged: {}. If you changed it on purpose, delete its checksums.txt",
           folder.string(), *damage);
  }
}

}  // namespace

bool names_model_folder(const std::string& spec) {
  std::error_code ignored;
  return fs::is_directory(spec, ignored) || run_of_best(spec);
}

void with_model_folder(const std::string& spec, const std::function<void(const Path&)>& open) {
  // A run renames a folder before it empties it. One that is still there at the end was whole.
  for (Path folder; !status_of(folder);) {
    const std::optional<Path> run = run_of_best(spec);
    const bool is_run = !run && !is_hf_folder(spec) && !is_adapter_folder(spec);
    folder = is_run ? newest_model_of(spec) : Path(spec);
    if (run) folder = best_model_of(*run, spec);
    try {
      if (!is_run) check_undamaged(folder);
      open(folder);
    } catch (const std::exception&) {
      if (status_of(folder)) throw;
    }
  }
}

}  // namespace kiln
