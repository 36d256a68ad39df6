#include "train/plan/resume.h"

#include <fmt/format.h>

#include <algorithm>

#include "system/log.h"

namespace kiln {
namespace {

using Resumed = RunDirectory::Resumed;

using OnResume = Setting::OnResume;

OnResume policy_of(const std::string& flag) {
  TrainSettings scratch;
  const SettingsTable table = table_of(scratch);
  const Setting* setting = find_setting(table, flag);
  return setting != nullptr ? setting->on_resume : OnResume::kChanges;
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

/// A checkpoint has the model itself, and only an adapter needs its base.
std::string model_of(const Resumed& resumed) {
  return resumed.snapshot.config().lora ? resumed.base : to_string(resumed.snapshot.config());
}

/// Only rank 0 has read run.json, since the others need not see the folder until it has a
/// checkpoint.
StoredFlags unsaved_flags(const RunDirectory& directory, const distributed::ProcessGroup& group) {
  const std::string own = to_line(directory.unsaved().value_or(RunSettings()).to_json());
  return RunSettings::from_json(ParsedJson::parse(group.share(own)[0])).flags;
}

/// The weights come from the checkpoint, so other weights of the same shape would go unused.
void check_model(const RunPlan& plan, const Resumed& resumed) {
  const std::string& given = plan.settings.model;
  const std::string first = value_in(resumed.settings.flags, "--model");
  for (const Path& known :
       {Path(first), Path(model_of(resumed)), resumed.folder, plan.directory.path()}) {
    std::error_code ignored;
    if (given == known || std::filesystem::equivalent(given, known, ignored)) return;
  }
  // Two spellings of a shape have been compared already.
  if (parse_config(given, kGpt2Vocab) && parse_config(first, kGpt2Vocab)) return;
  if (!resumed.snapshot.config().lora) {
    reject(
        "cannot resume {}: its --model was {}, and is now {}; the weights come from the "
        "checkpoint, so leave --model out, or start a new run",
        plan.directory.path().string(), first, given);
  }
  log_line(fmt::format("kiln: --model changes from {} to {}", resumed.base, given));
}

struct Change {
  std::string flag, before, after;
};

std::vector<Change> changes_between(const StoredFlags& before, const StoredFlags& after) {
  StoredFlags either = before;
  either.insert(after.begin(), after.end());
  std::vector<Change> changes;
  for (const auto& [flag, values] : either) {
    // A toggle that is off is stored only if it was given.
    const auto shown = [&flag](const StoredFlags& flags) {
      const std::string value = value_in(flags, flag);
      return value == "false" || value.empty() ? "none" : value;
    };
    if (shown(before) != shown(after)) changes.push_back({flag, shown(before), shown(after)});
  }
  return changes;
}

/// Whether a flag that says what the data is, or how it is read, has changed. Files may move.
bool changes_data(const Change& change, const StoredFlags& before, const StoredFlags& after) {
  if (change.flag == "--data" || change.flag == "--val") {
    const auto names_in = [&](const StoredFlags& flags) {
      std::vector<Path> names;
      if (!flags.contains(change.flag)) return names;
      for (const std::string& value : flags.at(change.flag)) {
        const Path path = Path(value).lexically_normal();
        names.push_back((path.has_filename() ? path : path.parent_path()).filename());
      }
      return names;
    };
    return names_in(before) != names_in(after);
  }
  return policy_of(change.flag) == OnResume::kReadsData;
}

/// A run stores only a checksum of its tokens. If it began under an older reading, a new checksum
/// may come from kiln or from an edit of the files, and nothing tells which. So it goes on, unless
/// the reading cannot be the cause or a flag is.
void check_data(const RunPlan& plan, const RunSettings& before,
                const std::vector<Change>& changes) {
  const std::string then = value_in(before.facts, "data");
  const std::string& now = plan.data.identity;
  if (then == now) return;
  if (before.reading >= kReadingVersion || plan.data.is_verbatim ||
      std::ranges::any_of(changes, [&](const Change& change) {
        return changes_data(change, before.flags, plan.stored.flags);
      })) {
    reject("cannot resume {}: its data was {}, and is now {}", plan.directory.path().string(), then,
           now);
  }
  log_line(
      fmt::format("kiln: the data reads differently than when an older kiln began this run: it was "
                  "{}, and is now {}. The run goes on with the data as it reads now",
                  then, now));
}

void check_change(const Change& change, const RunPlan& plan, int64_t done) {
  const std::string run = plan.directory.path();
  if (policy_of(change.flag) == OnResume::kFixed)
    reject("cannot resume {}: its {} was {}, and is now {}", run, change.flag, change.before,
           change.after);
  const bool ends_here = change.flag == "--steps" && plan.schedule.steps == done;
  if (!plan.is_finished || ends_here || policy_of(change.flag) == OnResume::kOfTheJob) return;
  reject(
      "the run in {} is finished, so a change of {} from {} to {} would have no effect; to go on, "
      "raise {}",
      run, change.flag, change.before, change.after,
      done < plan.schedule.steps ? "--early-stopping" : "--steps");
}

}  // namespace

TrainSettings resumed_settings(const TrainSettings& requested, const RunDirectory& directory,
                               const distributed::ProcessGroup& group) {
  const std::optional<Resumed>& resumed = directory.resumed();
  if (!resumed) {
    TrainSettings settings = merged_with(requested, unsaved_flags(directory, group));
    if (settings.resume && settings.data.empty())
      reject("--resume --out {}: there is no run there; to start one, give --data", settings.out);
    return settings;
  }
  // The checkpoint has the model and its tokenizer, wherever they once came from.
  StoredFlags stored = resumed->settings.flags;
  stored["--model"] = {model_of(*resumed)};
  stored.erase("--tokenizer");
  TrainSettings settings = merged_with(requested, stored);
  // A command that is repeated must get the same tokenizer as one that leaves the flag out.
  if (const auto first = resumed->settings.flags.find("--tokenizer");
      first != resumed->settings.flags.end() &&
      first->second == std::vector{settings.text.tokenizer}) {
    settings.text.tokenizer.clear();
    settings.given.erase("--tokenizer");
  }
  if (settings.compute.tuning.empty()) {
    settings.compute.tuning = resumed->folder.parent_path() / kTuningName;
    settings.compute.tuning_is_optional = true;
  }
  return settings;
}

Rewarm rewarm_for(const Schedule& schedule, const Resumed& resumed) {
  constexpr double kSmallRise = 1.1;
  const int64_t done = resumed.snapshot.steps;
  const int64_t left = schedule.steps - done;
  const int64_t steps_before = merged_with({}, resumed.settings.flags).steps.value_or(0);
  const double last_rate = resumed.line.value("lr", 0.0);
  if (schedule.steps <= steps_before || left < 2 ||
      schedule.rate(done - 1) <= kSmallRise * last_rate)
    return resumed.settings.rewarm;
  return {done,
          std::clamp<int64_t>(std::max({schedule.warmup, left / 10, int64_t{10}}), 1, left / 2),
          last_rate};
}

void check_changes(const RunPlan& plan) {
  const std::optional<Resumed>& resumed = plan.directory.resumed();
  const std::optional<RunSettings> before = resumed ? resumed->settings : plan.directory.unsaved();
  if (!before) return;
  const std::string run = plan.directory.path();
  std::vector<Change> changes = changes_between(normalized(before->flags), plan.stored.flags);
  // Records that were read as text, and are examples now, get a date without being asked.
  std::erase_if(changes, [](const Change& change) {
    return change.flag == "--chat-date" && change.before == "none";
  });
  if (resumed) {
    const std::string then = value_in(before->facts, "model shape");
    if (const std::string now = value_in(plan.stored.facts, "model shape"); then != now)
      reject("cannot resume {}: its model shape was {}, and is now {}", run, then, now);
    check_data(plan, *before, changes);
    const int64_t done = resumed->snapshot.steps;
    if (plan.schedule.steps < done)
      reject("cannot resume {} with --steps {}: it has taken {} already", run, plan.schedule.steps,
             done);
    check_model(plan, *resumed);
    for (const Change& change : changes) check_change(change, plan, done);
  } else {
    log_line(fmt::format("kiln: {} has no checkpoint yet, so its run starts again", run));
  }
  for (const Change& change : changes) {
    log_line(fmt::format("kiln: {} changes from {} to {}{}", change.flag, change.before,
                         change.after, plan.is_finished ? ", but no step is left to take" : ""));
  }
  if (const Rewarm& rewarm = plan.schedule.rewarm;
      resumed && rewarm.start != resumed->settings.rewarm.start) {
    log_line(
        fmt::format("kiln: the longer schedule has a higher rate than the last step's {:.3g}, so "
                    "it warms up again over {} steps",
                    rewarm.from, rewarm.steps));
  }
}

}  // namespace kiln
