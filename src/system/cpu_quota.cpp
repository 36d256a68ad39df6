#include "system/cpu_quota.h"

#include <algorithm>
#include <climits>
#include <filesystem>
#include <fstream>
#include <string>

#include "core/numeric.h"

namespace kiln {
namespace {

using Folder = std::filesystem::path;

/// A group may run for `quota` microseconds in each `period`. "max" and −1 mean no limit.
int64_t cores_allowed_by(const Folder& group) {
  int64_t quota = 0;
  int64_t period = 0;
  std::ifstream(group / "cpu.max") >> quota >> period;
  std::ifstream(group / "cpu.cfs_quota_us") >> quota;  // Version 1 has these two instead.
  std::ifstream(group / "cpu.cfs_period_us") >> period;
  return quota > 0 && period > 0 ? ceil_div(quota, period) : INT_MAX;
}

}  // namespace

std::optional<int> cpu_quota() {
  int64_t cores = INT_MAX;
  std::ifstream groups("/proc/self/cgroup");
  // Each line is NUMBER:CONTROLLERS:PATH. Version 2 lists no controllers.
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    if (!controllers.empty() && controllers != "cpu" && !controllers.starts_with("cpu,")) continue;
    // The limit of each enclosing group holds too. A container sees its own group as the root.
    Folder group = Folder("/sys/fs/cgroup") / controllers;
    cores = std::min(cores, cores_allowed_by(group));
    for (const Folder& name : Folder(path).relative_path())
      cores = std::min(cores, cores_allowed_by(group /= name));
  }
  return cores < INT_MAX ? std::optional(static_cast<int>(cores)) : std::nullopt;
}

}  // namespace kiln
