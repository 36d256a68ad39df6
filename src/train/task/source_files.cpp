#include "train/task/source_files.h"

#include <algorithm>

#include "core/check.h"
#include "core/parse.h"
#include "data/paths.h"
#include "system/log.h"

namespace kiln {
namespace {

std::vector<DataSource> expand(const std::vector<std::string>& patterns, std::string_view flag,
                               DataRules rules, const Path& run) {
  const std::vector<std::vector<Path>> lists = expand_each(patterns, flag, rules, run);
  std::vector<DataSource> sources(lists.size());
  for (std::size_t i = 0; i < lists.size(); ++i) sources[i] = {patterns[i], lists[i]};
  return sources;
}

/// Takes the files of `others` out of the sources, with a notice, unless that would leave none.
/// Returns whether the two are apart now.
bool remove_from(std::vector<DataSource>& sources, std::string_view flag,
                 const std::vector<Path>& others, std::string_view other_flag) {
  std::set<FileId> ids;
  for (const Path& file : others) {
    if (const std::optional<FileStatus> status = status_of(file)) ids.insert(status->id);
  }
  const auto is_other = [&](const Path& file) {
    const std::optional<FileStatus> status = status_of(file);
    return status && ids.contains(status->id);
  };
  const std::vector<Path> files = files_of(sources);
  const auto count = std::count_if(files.begin(), files.end(), is_other);
  if (count == 0 || count == std::ssize(files)) return count == 0;
  notice_once(fmt::format("left out of {} what {} names too: {} file(s), such as {}", flag,
                          other_flag, count,
                          std::find_if(files.begin(), files.end(), is_other)->string()));
  for (DataSource& source : sources) std::erase_if(source.files, is_other);
  return true;
}

/// Drops empty sources, and joins the rest if there are more than `most`.
void simplify(std::vector<DataSource>& sources, std::size_t most) {
  std::erase_if(sources, [](const DataSource& source) { return source.files.empty(); });
  if (sources.size() > most) sources = {{sources[0].name, files_of(sources)}};
}

}  // namespace

std::optional<double> held_out_fraction(const TrainSettings& settings) {
  if (settings.val.size() != 1) return std::nullopt;
  const std::string& value = settings.val[0];
  const std::optional<double> number = value == "none" ? 0 : parse_exactly<double>(value);
  if (!number) return std::nullopt;
  const bool is_fraction = *number >= 0 && *number < 1;
  if (status_of(value)) {
    if (!is_fraction) return std::nullopt;
    reject("--val {0} could mean a share of --data or the path; for the path, write ./{0}", value);
  }
  if (!is_fraction)
    reject("--val {}: expected files, a fraction below 1 such as 0.1, or none", value);
  return number;
}

SourceFiles find_sources(const TrainSettings& settings, DataRules rules) {
  const auto val = held_out_fraction(settings) ? std::vector<std::string>() : settings.val;
  SourceFiles sources{expand(settings.data, "--data", rules, settings.out),
                      expand(val, "--val", rules, settings.out)};
  if (!rules.by_source) {
    simplify(sources.data, 1);
    simplify(sources.val, 1);
    return sources;
  }
  if (!settings.hellaswag.empty())
    remove_from(sources.data, "--data", {settings.hellaswag}, "--hellaswag");
  sources.val_is_data = !remove_from(sources.data, "--data", files_of(sources.val), "--val") &&
                        !remove_from(sources.val, "--val", files_of(sources.data), "--data");
  constexpr std::size_t kMostSources = 16;
  if (settings.weights.empty()) simplify(sources.data, kMostSources);
  simplify(sources.val, kMostSources);
  return sources;
}

std::vector<Path> files_of(const std::vector<DataSource>& sources) {
  std::vector<Path> files;
  for (const DataSource& source : sources)
    files.insert(files.end(), source.files.begin(), source.files.end());
  return files;
}

}  // namespace kiln
