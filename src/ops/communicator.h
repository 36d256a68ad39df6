#pragma once

#include <vector>

#include "ops/variant.h"

namespace kiln {

/// For each rank, the elements in its part of a flat tensor. The parts lie in the order of the
/// ranks, and any may have none.
using Counts = std::vector<int64_t>;

/// The processes that train one model together. All of them must make the same calls in the same
/// order.
class Communicator {
 public:
  virtual ~Communicator() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int ranks() const = 0;

  // These take fp32 or bf16 device tensors that do not overlap, and queue their work on `stream` as
  // a kernel would, so a graph can record them. `own` is empty on a rank whose count is 0.

  /// `own` gets this rank's part of the sum of all ranks' `whole`.
  virtual void reduce_scatter(const Tensor& whole, const Tensor& own, const Counts& counts,
                              Stream stream) = 0;
  /// `whole` gets each rank's `own`.
  virtual void all_gather(const Tensor& own, const Tensor& whole, const Counts& counts,
                          Stream stream) = 0;
};

}  // namespace kiln
