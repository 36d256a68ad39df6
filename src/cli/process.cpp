#include "cli/process.h"

#include <cstdio>

#include "system/log.h"
#include "train/loop/train_loop.h"

namespace kiln::cli {

int exit_status_of(const std::exception& error) {
  constexpr int kSignalled = 128;
  if (const auto* interrupted = dynamic_cast<const Interrupted*>(&error))
    return kSignalled + interrupted->signal;
  return status_for(error);
}

void flush_results() {
  // An earlier write may have failed, and left nothing to flush.
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
    throw Error("cannot write the result to stdout");
}

void run_as_rank(const distributed::Launch& launch,
                 const std::function<void(const distributed::ProcessGroup&)>& body) {
  const distributed::ProcessGroup group(launch);
  try {
    body(group);
    flush_results();
  } catch (const std::exception& error) {
    if (group.ranks() == 1) throw;
    group.abort(exit_status_of(error), error.what());
  }
  group.leave();
}

}  // namespace kiln::cli
