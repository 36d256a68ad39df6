#pragma once

#include "data/packing.h"
#include "model/batch.h"

namespace kiln {

/// So many of the packed rows from `first` on, as a host batch in which each scored token weighs
/// the same.
[[nodiscard]] Batch packed_batch(const Packing& packing, int64_t first, int64_t rows, int64_t seq);

/// Deals out packed examples, anew for each epoch. An epoch is a whole number of steps, so the last
/// may have empty rows. A step's rows depend on the seed, the step and `rows_per_step` alone.
class ExampleLoader {
 public:
  /// The examples must outlive it.
  ExampleLoader(const Examples& examples, int64_t rows_per_step, int64_t seq, uint64_t seed);

  [[nodiscard]] Batch batch(int64_t step);
  /// The packing of the step's epoch, and the step's first row in it.
  [[nodiscard]] std::pair<const Packing&, int64_t> rows_of(int64_t step);

 private:
  const Examples* examples_;
  int64_t rows_per_step_, seq_;
  uint64_t seed_;
  int64_t epoch_ = 0;
  Packing packing_;
};

}  // namespace kiln
