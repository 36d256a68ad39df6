#pragma once

#include <future>

#include "model/snapshot.h"

namespace kiln {

using SnapshotWriter = std::function<void(const Snapshot&)>;

/// Writes one checkpoint at a time. A part that is not finite fails the write.
class Saver {
 public:
  /// Copies the snapshot to host memory and writes it on another thread. If that memory is short,
  /// or unless `in_background`, it is written now, a part at a time.
  void save(const Snapshot& snapshot, const SnapshotWriter& write, bool in_background);
  /// Waits for the write in progress, and throws what it threw.
  void finish();
  /// Whether a write has ended that `finish` has not been called for.
  [[nodiscard]] bool has_ended() const;

 private:
  std::future<void> writing_;
};

}  // namespace kiln
