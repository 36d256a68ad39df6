#include "cli/process.h"

#include <cstdio>

#include "core/log.h"
#include "train/stop_signals.h"

namespace kiln::cli {

int exit_status_of(const std::exception& error) {
  constexpr int kSignalled = 128;
  if (const auto* interrupted = dynamic_cast<const Interrupted*>(&error))
    return kSignalled + interrupted->signal;
  return status_for(error);
}

void flush_results() {
  if (std::fflush(stdout) != 0) throw Error("cannot write the result to stdout");
}

void run_as_rank(const dist::Launch& launch, const std::function<void(const dist::Team&)>& body) {
  const dist::Team team(launch);
  try {
    body(team);
    flush_results();
  } catch (const std::exception& error) {
    if (team.ranks() == 1) throw;
    team.abort(exit_status_of(error), error.what());
  }
  team.leave();
}

}  // namespace kiln::cli
