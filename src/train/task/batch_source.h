#pragma once

#include <memory>

#include "model/batch.h"

namespace kiln {

/// Gives each step of a run its batch.
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  /// Returns a whole step's batch on the host, as `Engine::run` takes it. It stays valid until the
  /// next call. Steps are asked for in order. It must not call the process group: the loop passes
  /// a failure on to the other ranks.
  [[nodiscard]] virtual Batch batch(int64_t step) = 0;
  /// Follows `batch` once that has worked on all ranks, and may call the process group. A source
  /// whose ranks each make a part of a step's batch returns the whole here.
  [[nodiscard]] virtual Batch joined(Batch own) { return own; }
  /// Undoes the latest call of `batch`, because it failed on some rank or another rank paused the
  /// loop. That step may be asked for again. Only a source that keeps a position needs this.
  virtual void take_back() {}
};

/// The size of a step's batch, and one rank's part in it.
struct BatchShare {
  int64_t rows, seq;
  uint64_t seed;
  Span own_rows;
};

}  // namespace kiln
