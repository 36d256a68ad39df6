#pragma once

#include <span>

#include "model/layers/block.h"

namespace kiln {

/// Keeps the blocks' inputs in host memory from the forward pass to the backward pass. They are all
/// that Recompute::kBlock saves. Each travels while its neighbour works, and the last one stays.
class ActivationStash {
 public:
  /// Only allocates, for inputs of up to so many elements.
  ActivationStash(const Executor& executor, int64_t layers, int64_t elements, DType dtype);

  /// Follows a block's forward pass. That block is the last of `done`.
  void put(Executor& executor, std::span<SavedBlock> done) const;
  /// Precedes a block's backward pass. That block is the last of `left`.
  void take(Executor& executor, std::span<SavedBlock> left) const;

 private:
  [[nodiscard]] Tensor place_of(int64_t layer, const Tensor& input) const;
  void start_copy(Executor& executor, Stream stream, const Tensor& from, const Tensor& to) const;
  void await_copy(const Executor& executor) const;

  std::vector<Tensor> places_;
  std::shared_ptr<Event> copied_;
};

}  // namespace kiln
