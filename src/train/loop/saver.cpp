#include "train/loop/saver.h"

#include <omp.h>

#include <map>
#include <tuple>

#include "core/check.h"
#include "core/host_tensor.h"

namespace kiln {
namespace {

using Part = Snapshot::Part;

Snapshot with_checked_tensors(Snapshot snapshot) {
  snapshot.read = [read = snapshot.read, steps = snapshot.steps](Part part,
                                                                 const Parameter& parameter) {
    Tensor tensor = read(part, parameter);
    if (!is_all_finite(tensor))
      fail("the state after step {} is not finite, so it was not saved", steps);
    return tensor;
  };
  return snapshot;
}

Snapshot copied_to_host(Snapshot snapshot) {
  const auto copies = std::make_shared<std::map<std::pair<Part, int64_t>, Tensor>>();
  for (const Part part : snapshot.parts()) {
    for (const Parameter& parameter : snapshot.table.parameters) {
      if (snapshot.has(part, parameter))
        (*copies)[{part, parameter.index}] = snapshot.read(part, parameter);
    }
  }
  snapshot.read = [copies](Part part, const Parameter& parameter) {
    return copies->at({part, parameter.index});
  };
  return snapshot;
}

/// What the root asks the other ranks to help with. A negative index ends their service.
struct Request {
  int64_t part = 0;  ///< As wide as the index, so that no padding is sent.
  int64_t index = -1;
};

}  // namespace

void use_on_root(const Snapshot& snapshot, const distributed::ProcessGroup& group,
                 const SnapshotWriter& use) {
  std::exception_ptr error;
  if (group.is_root()) {
    Snapshot announced = snapshot;
    announced.read = [&](Part part, const Parameter& parameter) {
      std::ignore = group.gather(Request{static_cast<int64_t>(part), parameter.index});
      return snapshot.read(part, parameter);
    };
    try {
      use(announced);
    } catch (...) {
      error = std::current_exception();
    }
  }
  // The root's own empty request ends this loop on all ranks.
  for (Request asked = group.gather(Request())[0]; asked.index >= 0;
       asked = group.gather(Request())[0])
    std::ignore =
        snapshot.read(static_cast<Part>(asked.part), snapshot.table.parameters.at(asked.index));
  group.all_or_throw([&] {
    if (error) std::rethrow_exception(error);
  });
}

void Saver::save(const Snapshot& snapshot, const SnapshotWriter& write, bool in_background) {
  finish();
  // One fp32 part, or three and one of bf16, with as much again left for the rest of the machine.
  const int64_t bytes_per_parameter = 2 * (snapshot.weights_only ? 4 : 14);
  if (!in_background || snapshot.is_sharded ||
      bytes_per_parameter * snapshot.config().trainable_count() > free_host_memory()) {
    write(with_checked_tensors(snapshot));
    return;
  }
  writing_ = std::async(std::launch::async, [write, copy = copied_to_host(snapshot)]() mutable {
    omp_set_num_threads(1);  // For this thread only. Training has the rest.
    write(with_checked_tensors(std::exchange(copy, {})));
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
