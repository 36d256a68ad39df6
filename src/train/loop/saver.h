#pragma once

#include <future>

#include "distributed/process_group.h"
#include "model/snapshot.h"

namespace kiln {

using SnapshotWriter = std::function<void(const Snapshot&)>;

/// All ranks call this. The root runs `use`, and the others supply their shares of each tensor that
/// it reads meanwhile. If `use` throws, all ranks do.
void use_on_root(const Snapshot& snapshot, const distributed::ProcessGroup& group,
                 const SnapshotWriter& use);

/// Writes one checkpoint at a time. A tensor that is not finite fails the write.
class Saver {
 public:
  /// Copies the snapshot to host memory and writes it on another thread. If that memory is short,
  /// or unless `in_background`, it is written now, a tensor at a time.
  void save(const Snapshot& snapshot, const SnapshotWriter& write, bool in_background);
  /// Waits for the write in progress, and throws what it threw.
  void finish();
  /// Whether a write has ended that `finish` has not been called for.
  [[nodiscard]] bool has_ended() const;

 private:
  std::future<void> writing_;
};

}  // namespace kiln
