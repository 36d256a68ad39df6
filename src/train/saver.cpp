#include "train/saver.h"

#include <omp.h>

#include <map>

#include "core/check.h"
#include "core/host_tensor.h"

namespace kiln {
namespace {

using Part = Snapshot::Part;

Snapshot with_checked_parts(Snapshot snapshot) {
  snapshot.part = [fetch = snapshot.part, steps = snapshot.steps](Part which) {
    Weights weights = fetch(which);
    if (weights.flat.dtype() == DType::kF32 && !is_all_finite(weights.flat)) {
      fail("the state after step {} is not finite, so it was not saved", steps);
    }
    return weights;
  };
  return snapshot;
}

Snapshot copied_to_host(Snapshot snapshot) {
  const auto copies = std::make_shared<std::map<Part, Weights>>();
  for (const Part part : snapshot.parts()) copies->emplace(part, snapshot.part(part));
  snapshot.part = [copies](Part which) { return copies->at(which); };
  return snapshot;
}

}  // namespace

void Saver::save(const Snapshot& snapshot, const SnapshotWriter& write, bool in_background) {
  finish();
  // Three fp32 parts and one of bf16, with as much again left for the rest of the machine.
  constexpr int64_t kBytesPerParameter = 2 * 14;
  if (!in_background ||
      kBytesPerParameter * snapshot.config.parameter_count() > free_host_memory()) {
    write(with_checked_parts(snapshot));
    return;
  }
  writing_ = std::async(std::launch::async, [write, copy = copied_to_host(snapshot)]() mutable {
    omp_set_num_threads(1);  // For this thread only. Training has the rest.
    write(with_checked_parts(std::exchange(copy, {})));
  });
}

void Saver::finish() {
  if (writing_.valid()) writing_.get();
}

bool Saver::has_ended() const {
  return writing_.valid() &&
         writing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace kiln
