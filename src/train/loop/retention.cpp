#include "train/loop/retention.h"

#include <algorithm>
#include <ranges>

#include "data/paths.h"
#include "formats/best_model.h"
#include "system/json.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

/// Returns an empty object if the checkpoint's state cannot be read.
ParsedJson training_state_of(const Path& folder) {
  try {
    const MappedFile file(folder / kTrainingStateName);
    return parse_json_object(file.text(), file.name());
  } catch (const InputError&) {
    return ParsedJson::object();
  }
}

/// A damaged checkpoint may lack one of its three files. The user's copy of a checkpoint, under the
/// name of another step, has all three and is not kiln's.
bool is_own_checkpoint(int64_t step, const Path& folder) {
  const auto exists = [&](const char* name) { return status_of(folder / name).has_value(); };
  const std::array names{kTrainingStateName, kOptimizerName, kChecksumsName};
  return !fs::is_symlink(folder) && std::ranges::count_if(names, exists) >= 2 &&
         training_state_of(folder).value("step", ParsedJson(step)) == step;
}

/// A finished run has named this checkpoint as its result, so other things may refer to it.
bool was_final(int64_t step, const Path& folder) {
  const ParsedJson state = training_state_of(folder);
  const ParsedJson::json_pointer steps("/notes/flags/--steps/0");
  return state.contains(steps) && state[steps] == std::to_string(step);
}

}  // namespace

bool has_own_checkpoint(const Path& run) {
  return std::ranges::any_of(checkpoints_in(run), [](const auto& entry) {
    return is_own_checkpoint(entry.first, entry.second);
  });
}

void check_names_are_free(const Path& run, int64_t start, int64_t end) {
  const auto check = [&](std::string_view prefix, const auto& is_own) {
    for (const auto& [step, entry] : numbered_entries(run, prefix)) {
      if (step <= start || step > end || !is_taken(entry) || is_own(step, entry)) continue;
      reject(
          "--out {}: the run may need the name {}, and what has that name is not as kiln wrote "
          "it; move it, or choose another folder",
          run.string(), entry.filename().string());
    }
  };
  check(kStepPrefix, is_own_checkpoint);
  check(kBestPrefix, is_own_best_model);
}

void set_aside_checkpoints_after(const Path& run, int64_t step) {
  for (const auto& [later, folder] : checkpoints_in(run)) {
    if (later <= step || !is_own_checkpoint(later, folder)) continue;
    Path aside = folder.string() + ".damaged";
    for (int copy = 2; fs::exists(fs::symlink_status(aside)); ++copy)
      aside = fmt::format("{}.damaged{}", folder.string(), copy);
    fs::rename(folder, aside);
  }
}

void remove_old_checkpoints(const Path& run, Retention retention,
                            const std::set<int64_t>& early_stops) {
  if (retention.last == 0) return;
  const std::map<int64_t, Path> all = checkpoints_in(run);
  int64_t newer = 0;
  for (const auto& [step, folder] : std::views::reverse(all)) {
    if (!is_own_checkpoint(step, folder) || newer++ < retention.last) continue;
    const bool is_milestone = retention.every > 0 && step % retention.every == 0;
    if (!is_milestone && !early_stops.contains(step) && !was_final(step, folder))
      remove_listed_files(folder);
  }
}

}  // namespace kiln
