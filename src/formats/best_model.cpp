#include "formats/best_model.h"

#include "data/paths.h"
#include "formats/run_files.h"
#include "system/log.h"

namespace kiln {
namespace {

constexpr int kBestVersion = 1;

BestModel read_best_model(const Path& folder) {
  const MappedFile file(folder / kBestName);
  return read_json_object(file.text(), file.name(), [&](const ParsedJson& json) {
    if (json.at("version") != kBestVersion) {
      reject("{} has version {}, and this kiln reads {}; use a newer kiln", file.name(),
             excerpt(json.at("version")), kBestVersion);
    }
    return BestModel{folder, whole_number(json.at("step"), 1, INT64_MAX, file.name(), "step"),
                     json.at("val_loss").get<double>(), json.at("validation").get<std::string>()};
  });
}

void take_if_better(std::optional<BestModel>& best, const BestModel& other) {
  if (!best || other.val_loss < best->val_loss) best = other;
}

}  // namespace

Path best_model_path(const Path& run, int64_t step) {
  return run / fmt::format("{}{:08}", kBestPrefix, step);
}

bool is_own_best_model(int64_t step, const Path& folder) {
  try {
    return read_best_model(folder).step == step;
  } catch (const InputError&) {
    return false;
  }
}

void write_best_model(const BestModel& best, const WeightSource& weights, const AdapterBase& base,
                      const Tokenizer& tokenizer) {
  const Json note{{"format", "kiln-best"},
                  {"version", kBestVersion},
                  {"step", best.step},
                  {"val_loss", best.val_loss},
                  {"validation", best.validation}};
  // A resumed run with other settings can reach a better loss at the same step.
  if (is_own_best_model(best.step, best.folder)) remove_listed_files(best.folder);
  write_model_copy(weights, base, tokenizer, {{kBestName, to_lines(note)}}, best.folder);
  remove_best_models(best.folder.parent_path(), best.folder);
}

void remove_best_models(const Path& run, const Path& except) {
  for (const auto& [step, folder] : numbered_entries(run, kBestPrefix)) {
    if (folder.filename() != except.filename() && is_own_best_model(step, folder))
      remove_listed_files(folder);
  }
}

std::optional<BestModel> stored_best_model(const Path& run) {
  std::optional<BestModel> best;
  // There are two if the run is replacing one, or was killed just then. A list that is the same
  // afterwards shows that no folder was removed before it could be read.
  std::map<int64_t, Path> listed;
  for (auto now = numbered_entries(run, kBestPrefix); now != listed;
       now = numbered_entries(run, kBestPrefix)) {
    listed = now;
    best.reset();
    for (const auto& [step, folder] : listed) {
      try {
        if (const BestModel read = read_best_model(folder); read.step == step)
          take_if_better(best, read);
      } catch (const InputError& error) {
        if (status_of(folder / kBestName))
          notice_once(fmt::format("warning: passing over {}: {}", folder.string(), error.what()));
      }
    }
  }
  return best;
}

std::optional<BestModel> find_best_model(const Path& run) {
  std::optional<BestModel> best = stored_best_model(run);
  const int64_t stored_step = best ? best->step : 0;
  const std::map<int64_t, Path> checkpoints = checkpoints_in(run);
  for_each_logged_step(run / kMetricsName, [&](const ParsedJson& line, std::string_view) {
    const auto saved = checkpoints.find(line["step"]);
    if (saved == checkpoints.end() || saved->first <= stored_step || !has_number(line, "val_loss"))
      return;
    const double loss = has_number(line, "val_reward") ? -line["val_reward"].get<double>()
                                                       : line["val_loss"].get<double>();
    take_if_better(best, {saved->second, saved->first, loss});
  });
  return best;
}

}  // namespace kiln
