#pragma once

#include "infer/sequence.h"

namespace kiln {

/// Lets a sequence take over what an earlier one that began alike has left. The pool remembers the
/// pages. A recurrent state cannot go back to an earlier token, so such a model goes on only from
/// a snapshot. One is taken near the end of each prompt, and one where a prompt parts from the
/// earlier ones. The snapshot that was used longest ago makes room.
class PrefixCache {
 public:
  /// The pool and the runner must outlive it.
  PrefixCache(PagePool& pool, StepRunner& runner, const StepSizes& sizes);

  /// Gives a sequence that has no pages those that it can go on from.
  void recall(Sequence& sequence);
  /// Once it has its slot, and before `remember` can replace the snapshot that `recall` found.
  void restore_states(Sequence& sequence) const;
  /// How far the sequence may be read before `remember` must see it.
  [[nodiscard]] int64_t next_stop(const Sequence& sequence) const;
  void remember(Sequence& sequence);

 private:
  struct Snapshot {
    int32_t slot;
    int64_t prefix = -1;  ///< The id of PagePool's.
  };

  /// The numbers of tokens after which the sequence's states are kept.
  [[nodiscard]] std::vector<int64_t> stops_of(const Sequence& sequence) const;
  /// Makes the snapshot of this prefix the latest. Returns false if there is none.
  bool touch(int64_t prefix);

  PagePool& pool_;
  StepRunner& runner_;
  std::vector<Snapshot> snapshots_;  ///< The latest is last. Only a recurrent model has any.
};

}  // namespace kiln
