#include "data/paths.h"

#include <fnmatch.h>
#include <glob.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <set>

#include "core/check.h"
#include "core/parse.h"
#include "data/file_kind.h"
#include "data/own_outputs.h"
#include "formats/hub_dataset.h"
#include "system/log.h"
#include "system/progress_counter.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

/// Whether anything has this name, even a link that leads nowhere.
bool is_entry(const Path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

bool is_folder(const Path& path) {
  std::error_code ignored;
  return fs::is_directory(path.empty() ? "." : path, ignored);
}

/// The entries of a folder that a shell pattern matches, sorted. A wildcard matches no hidden
/// entry.
std::vector<Path> entries_of(const Path& folder, const char* pattern = "*") {
  std::vector<Path> entries;
  try {
    for (const Path& entry : fs::directory_iterator(folder.empty() ? "." : folder)) {
      if (fnmatch(pattern, entry.filename().c_str(), FNM_PERIOD) == 0)
        entries.push_back(folder / entry.filename());
    }
  } catch (const fs::filesystem_error& error) {
    reject("cannot list {}: {}", folder.string(), error.code().message());
  }
  std::sort(entries.begin(), entries.end());
  return entries;
}

/// Whether a link leads to a folder that contains it.
bool loops_back(const Path& link) {
  const Path target = fs::canonical(link);
  const Path place = fs::canonical(fs::absolute(link).parent_path());
  return std::mismatch(target.begin(), target.end(), place.begin(), place.end()).first ==
         target.end();
}

/// A folder and all folders below it, apart from hidden ones. Each comes once, however many links
/// lead to it, and under its own name if it has one here.
std::vector<Path> folders_under(const Path& root, bool follows_links) {
  std::vector<Path> folders;
  std::set<FileId> seen;
  std::deque<Path> waiting{root};
  while (!waiting.empty()) {
    const Path folder = waiting.front();
    waiting.pop_front();
    if (!seen.insert(status_of(folder / ".").value_or(FileStatus()).id).second) continue;
    folders.push_back(folder);
    for (const Path& entry : entries_of(folder)) {
      if (!is_folder(entry)) continue;
      if (!fs::is_symlink(entry)) {
        waiting.push_front(entry);
      } else if (follows_links && !loops_back(entry)) {
        waiting.push_back(entry);
      }
    }
    note_progress();
  }
  return folders;
}

std::vector<Path> matches_in(const Path& folder, const Path& part) {
  // A name that exists is taken as it is, even if it has a * or a [.
  if (is_entry(folder / part)) return {folder / part};
  if (!is_folder(folder)) return {};
  return part == "**" ? folders_under(folder, true) : entries_of(folder, part.c_str());
}

/// As a shell's glob, in which `**` stands for any number of folders, including none.
std::vector<Path> matches_of(const Path& pattern) {
  std::vector<Path> matches{Path()};
  for (const Path& part : pattern) {
    std::vector<Path> longer;
    for (const Path& folder : matches) {
      const std::vector<Path> found = matches_in(folder, part);
      longer.insert(longer.end(), found.begin(), found.end());
    }
    matches = std::move(longer);
  }
  return matches;
}

std::vector<Path> shallow_matches_of(const std::string& pattern) {
  glob_t found{};
  const std::unique_ptr<glob_t, void (*)(glob_t*)> release(&found, globfree);
  if (glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found) != 0) return {};
  return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
}

/// Removes the files that pass a test, with a notice. Returns whether there were any.
bool leave_out(std::vector<Path>& files, const std::string& what,
               const std::function<bool(const Path&)>& test) {
  std::optional<Path> first;
  const std::size_t count = std::erase_if(files, [&](const Path& file) {
    const bool is_left_out = test(file);
    if (is_left_out && !first) first = file;
    return is_left_out;
  });
  if (first)
    notice_once(fmt::format("left out {}: {} file(s), such as {}", what, count, first->string()));
  return count > 0;
}

/// Expands one pattern.
class Expansion {
 public:
  Expansion(const std::string& pattern, DataRules rules, const Path& own_run)
      : rules_(rules), own_run_(own_run) {
    const bool is_literal = pattern == kStdin || is_entry(pattern);
    if (is_literal && (pattern == kStdin || !is_folder(pattern))) {
      files_ = {pattern};
      // The shell may have put an unfinished shard here, for shards/*.
      saw_own_ = leave_out(files_, "what kiln has not finished writing", is_partial_name);
      return;
    }
    if (pattern.empty()) return;
    std::vector<Path> matches{pattern};
    if (!is_literal)
      matches = rules_.deep_globs ? matches_of(pattern) : shallow_matches_of(pattern);
    for (const Path& match : matches) {
      if (!is_folder(match)) {
        named_.insert(match);
        files_.push_back(match);
        continue;
      }
      if (rules_.deep_globs && !is_literal && fs::is_symlink(match) && loops_back(match)) continue;
      for (const Path& folder : folders_under(match, rules_.deep_globs)) add_files_in(folder);
    }
    std::sort(files_.begin(), files_.end());
    if (rules_.deep_globs) drop_repeats();
    filter(pattern);
  }

  [[nodiscard]] const std::vector<Path>& files() const { return files_; }
  [[nodiscard]] bool saw_own_output() const { return saw_own_; }

 private:
  void add_files_in(const Path& folder) {
    for (const Path& entry : entries_of(folder)) {
      const std::optional<FileStatus> status = status_of(entry);
      if (!status || status->is_regular) files_.push_back(entry);
    }
  }

  /// A glob may match a folder as well as the files in it, or a link to it.
  void drop_repeats() {
    std::set<std::pair<FileId, Path>> seen;
    std::erase_if(files_, [&](const Path& file) {
      const FileId folder = status_of(file.parent_path() / ".").value_or(FileStatus()).id;
      return !seen.emplace(folder, file.filename()).second;
    });
  }

  [[nodiscard]] bool is_output(const Path& file) const {
    if (rules_.deep_globs) return is_own_output(file);
    const std::optional<Path> run = run_of(file);
    std::error_code ignored;
    return run && fs::equivalent(*run, own_run_, ignored);
  }

  void filter(const std::string& pattern) {
    leave_out(files_, "links that lead nowhere in " + pattern,
              [](const Path& file) { return !status_of(file); });
    saw_own_ = leave_out(files_, "kiln's own output in " + pattern,
                         [&](const Path& file) { return is_output(file); });
    // A file that a glob names is not questioned, just as if the shell had expanded it.
    leave_out(files_, "what is not text in " + pattern,
              [&](const Path& file) { return !named_.contains(file) && is_foreign(file, rules_); });
    if (!rules_.deep_globs) return;
    const auto has = [&](std::string_view extension) {
      return std::any_of(files_.begin(), files_.end(),
                         [&](const Path& file) { return file.extension() == extension; });
    };
    const bool has_tables = has(".parquet") || has(".arrow");
    leave_out(files_, "the description of the data set in " + pattern, [&](const Path& file) {
      return is_data_set_metadata(file) || (has_tables && file.filename() == "README.md");
    });
    const auto is_bin = [](const Path& file) { return file.extension() == ".bin"; };
    if (rules_.refuses_ambiguity && has(".bin") && !std::ranges::all_of(files_, is_bin)) {
      reject(
          "{} has token shards as well as text, which may be the same text twice; give a glob "
          "for one kind, such as '*.bin', or one for each",
          pattern);
    }
  }

  DataRules rules_;
  const Path& own_run_;
  std::vector<Path> files_;
  std::set<Path> named_;  ///< The files that the glob itself matches.
  bool saw_own_ = false;
};

}  // namespace

std::vector<std::vector<Path>> expand_each(const std::vector<std::string>& patterns,
                                           std::string_view flag, DataRules rules,
                                           const Path& own_run) {
  std::vector<std::vector<Path>> lists;
  for (const std::string& pattern : patterns) {
    if (pattern.starts_with(kHubScheme)) {
      lists.push_back(hub_dataset_files(pattern));
      continue;
    }
    const Expansion expansion(pattern, rules, own_run);
    // The shell's expansion of * names the run directory too, once the run has begun.
    if (expansion.files().empty() && !expansion.saw_own_output())
      reject("{} {}: no file matches", flag, pattern);
    lists.push_back(expansion.files());
  }
  if (!patterns.empty() && flattened(lists).empty())
    reject("{} {}: no file matches, apart from kiln's own output", flag, patterns[0]);
  return lists;
}

std::vector<Path> expand_paths(const std::vector<std::string>& patterns, std::string_view flag) {
  return flattened(expand_each(patterns, flag, DataRules()));
}

std::vector<Path> flattened(const std::vector<std::vector<Path>>& lists) {
  std::vector<Path> files;
  for (const std::vector<Path>& list : lists) files.insert(files.end(), list.begin(), list.end());
  return files;
}

std::map<int64_t, Path> numbered_entries(const Path& folder, std::string_view prefix) {
  std::map<int64_t, Path> entries;
  if (!std::filesystem::is_directory(folder)) return entries;
  for (const Path& path : std::filesystem::directory_iterator(folder)) {
    const std::string name = path.filename();
    if (!name.starts_with(prefix)) continue;
    const int64_t number = parse_exactly<int64_t>(name.substr(prefix.size())).value_or(-1);
    // Any other spelling, such as step_5, is the user's own and must not hide the real one.
    if (number >= 0 && name == fmt::format("{}{:08}", prefix, number)) entries[number] = path;
  }
  return entries;
}

}  // namespace kiln
