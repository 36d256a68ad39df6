#include "io/paths.h"

#include <glob.h>

#include <algorithm>

#include "core/check.h"

namespace kiln {
namespace {

std::vector<Path> matches_of(const std::string& pattern) {
  std::error_code ignored;
  if (std::filesystem::exists(pattern, ignored)) return {pattern};  // Even if it has a * or a [.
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

}  // namespace kiln
