#include "distributed/heartbeat.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>

#include "distributed/launch.h"
#include "system/progress_counter.h"

namespace kiln::distributed {
namespace {

std::atomic<int64_t> waits_begun;
std::atomic<int32_t> open_waits;
std::atomic<int32_t> open_steppings;

}  // namespace

Waiting::Waiting() {
  note_progress();
  ++waits_begun;
  ++open_waits;
}

Waiting::~Waiting() {
  note_progress();
  --open_waits;
}

Stepping::Stepping() {
  note_progress();
  ++open_steppings;
}

Stepping::~Stepping() { --open_steppings; }

Heartbeat Heartbeat::of_this_process() {
  return {progress_count(), waits_begun, open_waits, open_steppings};
}

void HangDetector::note(int rank, const Heartbeat& heartbeat) {
  if (heartbeat.progress != latest_.at(rank).progress) stalled_seconds_ = 0;
  latest_.at(rank) = heartbeat;
}

std::optional<std::string> HangDetector::after(double seconds) {
  const auto all = [&](auto holds) { return std::all_of(latest_.begin(), latest_.end(), holds); };
  if (all([](const Heartbeat& v) { return v.waiting == 0; })) return std::nullopt;
  stalled_seconds_ += seconds;
  const double limit =
      timeout_ *
      (all([](const Heartbeat& v) { return v.stepping > 0; }) ? 1 : kTimeoutFactorBetweenSteps);
  if (stalled_seconds_ < limit) return std::nullopt;
  std::vector<int> late;
  for (int rank = 0; rank < std::ssize(latest_); ++rank) {
    if (!all([&](const Heartbeat& v) { return v.waits <= latest_[rank].waits; }))
      late.push_back(rank);
  }
  return fmt::format("the run hangs: no rank has made progress for {} s{}", limit,
                     late.empty() ? "" : ", and the others wait for " + format_ranks(late));
}

}  // namespace kiln::distributed
