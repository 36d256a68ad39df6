#include "data/paths.h"

#include <glob.h>

#include <algorithm>

#include "core/check.h"
#include "core/parse.h"
#include "data/text.h"
#include "system/log.h"

namespace kiln {
namespace {

std::vector<Path> matches_of(const std::string& pattern) {
  std::error_code ignored;
  if (pattern == kStdin || std::filesystem::exists(pattern, ignored))
    return {pattern};  // Even if it has a * or a [.
  glob_t found{};
  const std::unique_ptr<glob_t, void (*)(glob_t*)> release(&found, globfree);
  if (glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found) != 0) return {};
  std::vector<Path> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  std::sort(paths.begin(), paths.end());
  return paths;
}

std::vector<Path> files_under(const Path& folder) {
  std::vector<Path> files;
  try {
    for (std::filesystem::recursive_directory_iterator entry(folder), end; entry != end; ++entry) {
      if (entry->path().filename().string().starts_with('.')) {
        entry.disable_recursion_pending();
      } else if (entry->is_regular_file()) {
        files.push_back(entry->path());
      }
    }
  } catch (const std::filesystem::filesystem_error& error) {
    reject("cannot list {}: {}", folder.string(), error.code().message());
  }
  std::sort(files.begin(), files.end());
  std::vector<Path> foreign;
  std::erase_if(files, [&](const Path& path) {
    const bool left_out = is_foreign(path);
    if (left_out) foreign.push_back(path);
    return left_out;
  });
  if (!foreign.empty()) {
    notice_once(fmt::format("left out what is not text in {}: {} file(s), such as {}",
                            folder.string(), foreign.size(), foreign[0].string()));
  }
  return files;
}

}  // namespace

std::vector<Path> expand_paths(const std::vector<std::string>& patterns, std::string_view flag) {
  std::vector<Path> files;
  for (const std::string& pattern : patterns) {
    const std::size_t before = files.size();
    for (const Path& match : matches_of(pattern)) {
      const auto found =
          std::filesystem::is_directory(match) ? files_under(match) : std::vector<Path>{match};
      files.insert(files.end(), found.begin(), found.end());
    }
    if (files.size() == before) reject("{} {}: no file matches", flag, pattern);
  }
  return files;
}

std::map<int64_t, Path> numbered_entries(const Path& folder, std::string_view prefix) {
  std::map<int64_t, Path> entries;
  if (!std::filesystem::is_directory(folder)) return entries;
  for (const Path& path : std::filesystem::directory_iterator(folder)) {
    const std::string name = path.filename();
    if (!name.starts_with(prefix)) continue;
    if (const auto number = parse_exactly<int64_t>(name.substr(prefix.size())))
      entries[*number] = path;
  }
  return entries;
}

}  // namespace kiln
