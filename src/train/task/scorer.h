#pragma once

#include <set>
#include "data/packing.h"
#include "train/task/task.h"

namespace kiln {

/// Gives the reference's `count` numbers for a set: by `score` while the run is new, and later as
/// they were stored.
using ReferenceFor = std::function<std::vector<float>(
    const Examples& set, int64_t count, const std::function<std::vector<float>()>& score)>;

/// Scores whole sets with the model as it is, and reads each shared prompt once. The ranks share
/// out the rows.
class Scorer {
 public:
  explicit Scorer(const TaskContext& context) : context_(context) {}

  using MakeBatch = std::function<Batch(const Packing&, int64_t first_row)>;
  using UseBatch =
      std::function<void(const Batch&, const Tensor& losses, const std::vector<int64_t>& examples)>;
  /// Hands `use` each of this rank's batches, with its tokens' cross-entropies and the examples in
  /// its rows.
  void for_own_batches(const Examples& set, const MakeBatch& make, const UseBatch& use);
  /// Adds up the ranks' values, of which each is 0 on all ranks but one.
  [[nodiscard]] std::vector<float> merged(std::vector<float> own) const;
  /// Of each example's scored tokens.
  [[nodiscard]] std::vector<float> log_probabilities(const Examples& set);

 private:
  /// A batch with its PrefixSharing's planes.
  struct HostBatch {
    explicit HostBatch(Batch rows);

    Batch batch;
    Tensor planes;
    SharingSizes sizes;
  };

  /// Returns the tokens' cross-entropies on the device, without waiting for them.
  [[nodiscard]] Tensor start_losses(const HostBatch& host);

  TaskContext context_;
  std::set<SharingSizes> tuned_;
};

}  // namespace kiln
